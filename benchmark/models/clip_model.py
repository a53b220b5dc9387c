"""open_clip's model at any image size, and its image encoder in the shape of a backbone."""

import math
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .clip_catalogue import find_entry

_RESNET_STRIDE = 32
_POSITIONS = ("visual.positional_embedding", "visual.attnpool.positional_embedding")
_SIGLIP_POSITIONS = "visual.trunk.pos_embed"
_NOT_WEIGHTS = ("input_resolution", "context_length", "vocab_size")


class Clip(open_clip.CLIP):
    """Both encoders, under open_clip's own keys."""

    def __init__(self, name: str, image_size: int) -> None:
        entry = find_entry(name)
        vision = entry.config["vision_cfg"]
        if not vision.get("patch_size"):  # a ResNet's first convolution rounds an odd size up
            image_size = (image_size + 1) // _RESNET_STRIDE * _RESNET_STRIDE
        if image_size < (smallest := vision.get("patch_size") or _RESNET_STRIDE):
            raise RuntimeError(f"one region is {smallest} px wide")
        super().__init__(**{**entry.config, "vision_cfg": {**vision, "image_size": image_size}})
        self.pretrained_cfg = {"mean": entry.mean, "std": entry.std, "hf_hub_id": entry.repository}

    def image_tower(self, by_values: bool) -> "ImageTower":
        return ImageTower(self.visual, by_values)


class Siglip(open_clip.CustomTextCLIP):
    """The same for SigLIP, whose image encoder is a ViT of timm's with an attention pool."""

    def __init__(self, name: str, image_size: int) -> None:
        entry = find_entry(name)
        vision = entry.config["vision_cfg"]
        sized = {**vision.get("timm_model_kwargs", {}), "img_size": image_size}
        super().__init__(**{**entry.config, "vision_cfg": {**vision, "timm_model_kwargs": sized}})
        if image_size < (smallest := self.visual.trunk.patch_embed.patch_size[0]):
            raise RuntimeError(f"one region is {smallest} px wide")
        self.pretrained_cfg = {"mean": entry.mean, "std": entry.std, "hf_hub_id": entry.repository}

    def image_tower(self, by_values: bool) -> "ImageTower":
        return ImageTower(self.visual, by_values)


class NoRandomWeights(TorchFunctionMode):
    """Within it, new layers get zeros. Drawing weights that are about to be replaced would take seconds."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return (arguments[0] if arguments else keywords["tensor"]).detach().zero_()
        return function(*arguments, **(keywords or {}))


def checkpoint_filter_fn(state: dict[str, Tensor], model: Clip | Siglip) -> dict[str, Tensor]:
    """Fit a file's weights to the model's image size. `load_weights` looks for this name, which is timm's."""
    if any(key.startswith("vision_model.") for key in state):
        raise ValueError("they are laid out for transformers. Give open_clip's file, open_clip_model.safetensors.")
    state, expected = {key: value for key, value in state.items() if key not in _NOT_WEIGHTS}, model.state_dict()
    for key in _POSITIONS:
        if key in state and key in expected and len(state[key]) != len(expected[key]):
            state[key] = _resized(state[key].float(), math.isqrt(len(expected[key]) - 1))
    if _SIGLIP_POSITIONS in state and _SIGLIP_POSITIONS in expected:
        grid = model.visual.trunk.patch_embed.grid_size
        state[_SIGLIP_POSITIONS] = resample_abs_pos_embed(state[_SIGLIP_POSITIONS], grid, num_prefix_tokens=0)
    return state


def _resized(positions: Tensor, side: int) -> Tensor:
    """[1 + H·W, D] to [1 + side², D]. Bicubic with no antialiasing, as in DualCoOp's code."""
    grid = positions[1:].T.unflatten(1, (math.isqrt(len(positions) - 1), -1))
    return torch.cat([positions[:1], F.interpolate(grid[None], (side, side), mode="bicubic")[0].flatten(1).T])


class ImageTower(nn.Module):
    """The image encoder as stages that run one after another. It shares its weights with `visual`.

    Its map [B, 2E, H, W] holds two vectors of the joint space at each position: that region's embedding, and then the
    whole image's. So the mean feature keeps CLIP's own embedding, which no mean of regions would give.
    """

    def __init__(self, visual: Any, by_values: bool) -> None:
        super().__init__()
        if hasattr(visual, "attnpool"):
            layers = [f"{kind}{number}" for number in (1, 2, 3) for kind in ("conv", "bn", "act")]
            self.stem: nn.Module = nn.Sequential(*map(visual.get_submodule, [*layers, "avgpool"]))
            self.stages = nn.Sequential(visual.layer1, visual.layer2, visual.layer3, visual.layer4)
            self.projection: nn.Module = _PoolProjection(visual.attnpool)
        elif hasattr(visual, "trunk"):
            self.stem, self.stages = _SiglipTokens(visual.trunk), visual.trunk.blocks
            self.projection = _SiglipProjection(visual.trunk)
        else:
            *blocks, last = visual.transformer.resblocks
            self.stem, self.stages = _PatchTokens(visual), nn.Sequential(*blocks, *([] if by_values else [last]))
            self.projection = _ValueProjection(visual, last) if by_values else _TokenProjection(visual)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.projection(self.stages(self.stem(images)))


class _PatchTokens(nn.Module):
    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.patches, self.norm = visual.conv1, visual.ln_pre
        self.class_token, self.positions = visual.class_embedding, visual.positional_embedding

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(patches.shape[0], 1, -1), patches], dim=1)
        return self.norm(tokens + self.positions)


class _TokenProjection(nn.Module):
    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.norm, self.weight, self.grid = visual.ln_post, visual.proj, visual.grid_size

    def forward(self, tokens: Tensor) -> Tensor:
        embeddings = self.norm(tokens) @ self.weight
        return _joint_map(embeddings[:, 1:].unflatten(1, self.grid), embeddings[:, 0])


class _ValueProjection(_TokenProjection):
    """The last block, for the class token. A region's embedding is what attending to that region alone would add.

    The patch tokens that leave the last block were never trained to match a text (Zhou et al., MaskCLIP, 2022).
    """

    def __init__(self, visual: Any, block: Any) -> None:
        super().__init__(visual)
        self.block = block

    def forward(self, tokens: Tensor) -> Tensor:
        block, attention = self.block, self.block.attn
        projected = F.linear(block.ln_1(tokens), attention.in_proj_weight, attention.in_proj_bias)
        queries, keys, values = projected.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries[:, :, :1], keys, values)
        added = attention.out_proj(torch.cat([attended, values[:, :, 1:]], dim=2).transpose(1, 2).flatten(2))
        whole = tokens[:, :1] + added[:, :1]
        return super().forward(torch.cat([whole + block.mlp(block.ln_2(whole)), added[:, 1:]], dim=1))


class _PoolProjection(nn.Module):
    """A region's embedding is what the attention pool would give if it attended to that region alone."""

    def __init__(self, pool: Any) -> None:
        super().__init__()
        self.pool = pool

    def forward(self, maps: Tensor) -> Tensor:
        regions = maps.permute(0, 2, 3, 1) + self.pool.positional_embedding[1:].unflatten(0, maps.shape[2:])
        return _joint_map(self.pool.c_proj(self.pool.v_proj(regions)), self.pool(maps))


class _SiglipTokens(nn.Module):
    def __init__(self, trunk: Any) -> None:
        super().__init__()
        self.patches, self.positions = trunk.patch_embed, trunk.pos_embed

    def forward(self, images: Tensor) -> Tensor:
        return self.patches(images) + self.positions


class _SiglipProjection(nn.Module):
    """As with a ResNet, a region's embedding is what the attention pool gives for that region alone."""

    def __init__(self, trunk: Any) -> None:
        super().__init__()
        self.norm, self.pool, self.grid = trunk.norm, trunk.attn_pool, trunk.patch_embed.grid_size

    def forward(self, tokens: Tensor) -> Tensor:
        tokens, pool = self.norm(tokens), self.pool
        regions = pool.proj(pool.kv(tokens).chunk(2, dim=2)[1])
        return _joint_map((regions + pool.mlp(pool.norm(regions))).unflatten(1, self.grid), pool(tokens))


def _joint_map(regions: Tensor, whole: Tensor) -> Tensor:
    """From [B, H, W, E] and [B, E]."""
    return torch.cat([regions, whole[:, None, None].expand_as(regions)], dim=3).permute(0, 3, 1, 2)
