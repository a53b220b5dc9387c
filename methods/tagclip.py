"""TagCLIP (https://arxiv.org/abs/2312.12828) tags images with a frozen CLIP ViT and no label.

Each patch is classified, and its scores are smoothed by the ViT's own attention. CLIP then takes a second look at a
crop around each likely class. Details that the paper leaves out follow the authors' code.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import Decline, Probability, register_method
from plbench.methods.clip_prompts import PHOTO, about_clip, cosines, filled, require_clip
from plbench.methods.terms import in_float32
from plbench.toolkit import NOT_FETCHED, Backbone, clip, digest, image_encoder, text_embeddings, text_encoder

_SUGGESTION = "clip-vit-b-16.openai"
_BACKGROUNDS = (
    "ground land grass tree building wall sky lake water river sea railway railroad keyboard helmet cloud house "
    "mountain ocean road rock street valley bridge sign"
)
_SCENE_TEMPLATES = [
    f"{start} {{}} in the scene." for start in ("there is a", "there is the", "this is a", "this is the", "this is one")
]
_VOC_SPELLINGS = {
    "motorcycle": "motorbike",
    "airplane": "aeroplane",
    "couch": "sofa",
    "potted plant": "pottedplant",
    "dining table": "diningtable",
    "tv": "tvmonitor",
}
_SMOOTHING_BLOCKS = slice(-4, -1)
_AT_ONCE = 4

_scored: dict[tuple[Any, ...], dict[str, np.ndarray]] = {}
"""By model, each image's scores. They depend on no seed or mask, so the cells of one process share them."""


def with_backgrounds(class_names: Sequence[str]) -> list[str]:
    """Background names take the patches that show no class. One that is a word of a class's name is left out."""
    words = {word.removesuffix("s") for name in class_names for word in name.lower().replace("_", " ").split()}
    return [*class_names, *(name for name in _BACKGROUNDS.split() if name.removesuffix("s") not in words)]


def _class_embeddings(backbone: Backbone, names: Sequence[str]) -> Tensor:
    """[K, E]: each name's mean direction over CLIP's 80 templates for ImageNet and five more."""
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    templates = [*(template("{}") for template in OPENAI_IMAGENET_TEMPLATES), *_SCENE_TEMPLATES]
    embeddings = text_embeddings(backbone, [prompt for template in templates for prompt in filled(template, names)])
    return F.normalize(embeddings, dim=1).unflatten(0, (len(templates), -1)).mean(dim=0)


def _stretched(scores: Tensor) -> Tensor:
    """Each column of [P, K], scaled to run from 0 to 1."""
    raised = scores - scores.amin(dim=0)
    return (raised / raised.amax(dim=0)).nan_to_num()


def _boxes_of_strong_patches(scores: Tensor) -> Tensor:
    """A mask [P, K]: for each class, the boxes around the connected patches that score above its mean."""
    from scipy import ndimage

    shares, side = _stretched(scores).T.cpu(), math.isqrt(len(scores))
    is_strong = (255 * shares).floor() > (255 * shares.mean(dim=1, keepdim=True)).floor()  # the authors' grey levels
    boxes = np.zeros((len(shares), side, side), bool)
    for box, strong in zip(boxes, is_strong.view(-1, side, side).numpy(), strict=True):
        for extent in ndimage.find_objects(ndimage.label(strong, structure=np.ones((3, 3)))[0]):
            box[extent] = True
    boxes[:, -1] = boxes[:, :, -1] = False  # the authors' boxes stop short of the last row and column
    return torch.from_numpy(boxes).flatten(1).T.to(scores.device)


def _likely_regions(refined: Tensor, num_classes: int, threshold: float) -> Iterator[tuple[int, list[int], Tensor]]:
    """For each likely class in one image's scores [P, K]: its column, the box of its best patches, and their mask."""
    refined, side = refined.cpu(), math.isqrt(len(refined))
    is_likely = refined[:, :num_classes].amax(dim=0) > torch.lerp(refined.min(), refined.max(), threshold)
    regions = (_stretched(refined) > 0.5).T.reshape(-1, side, side)
    for column in is_likely.nonzero()[:, 0].tolist():
        places = regions[column].nonzero()
        if not len(places) or places.amin(dim=0).max() == side - 1:
            return  # at an empty crop, the authors' code gives up on the remaining classes too
        top, left = places.amin(dim=0).tolist()
        bottom, right = (places.amax(dim=0) + 1).clamp(max=side - 1).tolist()
        yield column, [top, left, bottom, right], regions[column, top:bottom, left:right]


class Tagger(nn.Module):
    """From images [B, 3, S, S] to a probability for each of `classes` [K, E]. `visual` is open_clip's ViT."""

    def __init__(self, visual: Any, classes: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.visual, self.classes, self.scale = visual, nn.Buffer(classes), nn.Buffer(scale)

    def forward(self, images: Tensor, num_classes: int, threshold: float, local_weight: float) -> Tensor:
        """The probabilities of the first `num_classes`. The others are backgrounds."""
        coarse, affinity = self._patch_scores(images)
        # Dual-masking attention refinement: a class spreads only from the patches in its boxes.
        refined = affinity @ (coarse * torch.stack([_boxes_of_strong_patches(one) for one in affinity @ coarse]))
        scores = refined[..., :num_classes].amax(dim=1)

        # Class-wise reidentification.
        entries, crops, masks = [], [], []
        for row, image in enumerate(images):
            for column, box, region in _likely_regions(refined[row], num_classes, threshold):
                top, left, bottom, right = (edge * self.visual.patch_size[0] for edge in box)
                entries.append((row, column))
                crops.append(
                    F.interpolate(image[None, :, top:bottom, left:right], self.visual.image_size, mode="bilinear")
                )
                masks.append(F.interpolate(region[None, None].float(), self.visual.grid_size).flatten() > 0)
        for start in range(0, len(entries), _AT_ONCE):
            some = slice(start, start + _AT_ONCE)
            second_looks = self._crop_scores(torch.cat(crops[some]), torch.stack(masks[some]).to(images.device))
            for (row, column), second_look in zip(entries[some], second_looks, strict=True):
                scores[row, column] = torch.lerp(second_look[column], scores[row, column], local_weight)
        return scores

    def _tokens(self, images: Tensor) -> Tensor:
        """[B, 1 + P, D], the input of the first block."""
        visual, positions = self.visual, self.visual.positional_embedding
        patches = visual.conv1(images)
        if patches.shape[2:] != visual.grid_size:
            grid = positions[1:].T.unflatten(1, visual.grid_size)
            grid = F.interpolate(grid[None], patches.shape[2:], mode="bilinear")[0]
            positions = torch.cat([positions[:1], grid.flatten(1).T]).half()  # rounded, as in the authors' code
        class_tokens = visual.class_embedding.expand(len(images), 1, -1)
        return visual.ln_pre(torch.cat([class_tokens, patches.flatten(2).mT], dim=1) + positions)

    def _probabilities(self, tokens: Tensor) -> Tensor:
        return (self.scale * cosines(self.visual.ln_post(tokens) @ self.visual.proj, self.classes)).softmax(dim=-1)

    def _patch_scores(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each patch's probabilities [B, P, K], and the attention [B, P, P] that enough blocks agree on."""
        tokens, blocks, attentions = self._tokens(images), self.visual.transformer.resblocks, []
        for block in blocks:
            projected = F.linear(block.ln_1(tokens), block.attn.in_proj_weight, block.attn.in_proj_bias)
            queries, keys, values = projected.unflatten(2, (3, block.attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
            weights = (block.attn.scale * queries @ keys.mT).softmax(dim=3)
            attentions.append(weights.mean(dim=1)[:, 1:, 1:])
            # In the last block each patch attends to itself alone, and so keeps what it shows.
            attended = values if block is blocks[-1] else weights @ values
            tokens = tokens + block.attn.out_proj(attended.transpose(1, 2).flatten(2))
            tokens = tokens + block.mlp(block.ln_2(tokens))
        attention = torch.stack(attentions)
        votes = (attention > attention.mean(dim=(2, 3), keepdim=True)).sum(dim=0)
        affinity = attention[_SMOOTHING_BLOCKS].mean(dim=0) * (votes >= len(blocks) / 3)
        return self._probabilities(tokens[:, 1:]), affinity

    def _crop_scores(self, crops: Tensor, regions: Tensor) -> Tensor:
        """CLIP's probabilities [B, K] for crops, whose class tokens attend only to the patches in `regions` [B, P]."""
        tokens = self._tokens(crops)
        may_attend = regions.new_ones(len(crops), 1, tokens.shape[1], tokens.shape[1])
        may_attend[:, 0, 0, 1:] = regions
        *blocks, last = self.visual.transformer.resblocks
        for block in blocks:
            tokens = block(tokens, attn_mask=may_attend)
        inputs = last.ln_1(tokens)  # only the class token's output is needed
        whole = tokens[:, :1] + last.attention(inputs[:, :1], inputs, inputs, attn_mask=may_attend[:, :, :1])
        return self._probabilities((whole + last.mlp(last.ln_2(whole)))[:, 0])


class TagClipHead(nn.Module):
    def __init__(
        self,
        class_names: Sequence[str],
        backbone: Backbone,
        threshold: Probability = 0.5,
        local_weight: Probability = 0.5,
        voc_spellings: bool = False,
    ) -> None:
        super().__init__()
        names = with_backgrounds([_VOC_SPELLINGS.get(name, name) if voc_spellings else name for name in class_names])
        is_exported = backbone.weights_hash == NOT_FETCHED  # then its stored weights are about to be loaded
        scale = torch.ones(()) if is_exported else text_encoder(backbone).logit_scale.exp()
        self.tagger = Tagger(image_encoder(backbone), _class_embeddings(backbone, names), scale)
        self.arguments = len(class_names), threshold, local_weight
        self.identity = None if is_exported else (backbone.name, backbone.weights_hash, *names, *self.arguments)

    def forward(self, images: Tensor) -> Tensor:
        known = _scored.setdefault((*self.identity, images.device), {}) if self.identity else {}
        keys = [digest(image) for image in images.cpu().numpy()]
        new_rows = [row for row, key in enumerate(keys) if key not in known]
        for start in range(0, len(new_rows), _AT_ONCE):
            rows = new_rows[start : start + _AT_ONCE]
            found = in_float32(lambda pixels: self.tagger(pixels, *self.arguments), images[rows])
            for row, values in zip(rows, found.cpu().numpy(), strict=True):
                known[keys[row]] = values
        scores = torch.from_numpy(np.stack([known[key] for key in keys])).to(images.device)
        limits = torch.finfo(scores.dtype)
        return scores.clamp(limits.tiny, 1 - limits.eps).logit()


def prepare(*, class_names: Sequence[str], backbone: Backbone) -> dict[str, Any]:
    require_clip(backbone, _SUGGESTION, PHOTO, class_names)
    if clip.is_resnet(backbone.name) or clip.is_siglip(backbone.name):
        raise Decline(
            f"it needs a CLIP ViT with a class token, and {backbone.name} is none; use --backbone {_SUGGESTION}"
        )
    return {"note": "it sees no label"}


@register_method(
    "tagclip",
    title="TagCLIP",
    revision=1,
    trains=False,
    head=TagClipHead,
    pixels=True,
    prepare=prepare,
    dataset_defaults={"coco": {"voc_spellings": True}},
    about=about_clip(
        url="https://arxiv.org/abs/2312.12828",
        defaults="The authors' code, which spells six of COCO's classes as VOC does, such as 'sofa' for 'couch'.",
        departures=(
            "Images are squashed to the recipe's square. The authors keep each image's own size and shape.",
            "F1 takes a score of 0.5 as the threshold. The authors first stretch each image's scores to [0, 1].",
        ),
        check_with={"backbone": "clip-vit-tiny"},
    ),
)
def tag_clip(logits: Tensor, labels: Tensor) -> Tensor:
    """CLIP's patch scores, refined by its attention and by a second look at each likely class, with no training."""
    return 0 * logits.sum()
