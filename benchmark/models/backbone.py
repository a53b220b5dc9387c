"""Backbones: what a plan needs to know about one, and how a worker builds it."""

import dataclasses
import difflib
import importlib.metadata
import json
import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base.errors import InputError, describe
from ..base.files import cache_folder, user_path, write_json
from ..base.hashing import digest, seed_for
from ..recipes import SMALL_NETWORK, Recipe
from . import clip, dinov2
from .small import SmallNetwork
from .stages import CutBackbone, Layout, cut, needs_head
from .weights import TIMM_FILES, fetch_siglip_tokeniser, fetch_weights, load_weights

UNTRAINED = "none"
"""The value of `--weights` that asks for an untrained backbone."""
GIVEN_FEATURES = "features"
"""Stands for the backbone, and for its weights, where a dataset holds feature vectors."""
NOT_FETCHED = "not fetched"
"""Stands for weights that are not at hand, as in a dry run, or before those of an exported model are loaded."""
Crop = tuple[float, float, float, float]
WHOLE_IMAGE: Crop = (0, 0, 1, 1)
_BYPASSED = "bypassed"
_DESCRIPTION_VERSION = 5
_POOLED, _VALUES, MEAN = "pooled", "values", "mean"
"""After a colon in a name: timm's pooled features, a CLIP ViT's regions by their values, or the plain last map."""


@dataclass(frozen=True)
class Backbone:
    """The description of a backbone at one image size, frozen up to one stage. It holds no weights itself."""

    name: str
    """The backbone's name. It ends in ":pooled" or ":values" if its features are not its plain last map."""
    image_size: int
    """The side of its square input, in pixels."""
    freeze: str
    """The last frozen stage, as in the recipe."""
    weights_file: str | None
    """The file of its pretrained weights, if it has one."""
    weights_hash: str
    """A hash of those weights."""
    mean: list[float]
    """The mean of each colour channel, by which its input is normalised."""
    std: list[float]
    """The standard deviation of each colour channel, likewise."""
    map_shape: list[int]
    """The shape [D, H, W] of the last feature map."""
    frozen_flops: int
    """The operations of the frozen stages, in one image's forward pass."""
    trained_flops: int
    """The operations of the trained stages, likewise."""
    trained_parameters: int
    """The number of parameters in the trained stages."""
    activations: int = 0
    """How many numbers the trained stages save for one image's backward pass."""
    layers: int = 0
    """The number of layers."""
    crops: tuple[Crop, ...] = (WHOLE_IMAGE,)
    """The parts of each image that it sees as a teacher: left, top, right and bottom, as shares of the image. A crop
    whose left exceeds its right is mirrored."""

    @staticmethod
    def of_features(length: int) -> "Backbone":
        """The description that stands in for a backbone when a dataset holds feature vectors of this length."""
        return Backbone(GIVEN_FEATURES, 0, "all", None, GIVEN_FEATURES, [0] * 3, [1] * 3, [length, 1, 1], 0, 0, 0)

    def bypassed(self) -> "Backbone":
        """A stand-in that normalises images as this backbone does, and passes them on as they are."""
        return dataclasses.replace(self, name=_BYPASSED)

    def build(self, seed: int) -> CutBackbone:
        """Build the image encoder, split into frozen and trained stages. `seed` draws untrained weights."""
        if self.name in (GIVEN_FEATURES, _BYPASSED):
            return CutBackbone(torch.nn.Identity(), None, (), Layout())
        model = self.model(seed)
        encoder = model.image_tower(self.features == _VALUES) if clip.is_clip(self.name) else model
        return cut(encoder, self.freeze, self.image_size, self.features == _POOLED)

    @property
    def features(self) -> str:
        """What follows the colon in its name, or empty."""
        return split_name(self.name)[1]

    def model(self, seed: int) -> Any:
        """Build the whole model with its weights. A CLIP model includes its text encoder."""
        model = _create(split_name(self.name)[0], self.image_size, seed, self.weights_hash == UNTRAINED)
        if self.weights_file and load_weights(model, Path(self.weights_file), self.name) != self.weights_hash:
            raise InputError(f"{self.weights_file} has changed since the grid was planned. Run the command again.")
        return model


def split_name(name: str) -> tuple[str, str]:
    """The model's name, and the kind of features that follows its colon, if one does."""
    model, _, features = name.rpartition(":")
    return (model, features.lower()) if features.lower() in (_POOLED, _VALUES, MEAN) else (name, "")


def describe_backbone(recipe: Recipe, weights: str | os.PathLike[str] | None, download: bool = True) -> Backbone:
    """Check the recipe's backbone and its weights, fetching them if need be.

    The answer is kept, so that a grid on cached features never has to import timm.
    """
    name, features = split_name(recipe.backbone.lower())
    name = dinov2.NAMES[0] if name in dinov2.NAMES else name
    if weights is None:
        weights = UNTRAINED if name in (SMALL_NETWORK, *clip.TINY) else None
    elif (weights := os.fspath(weights)).lower() == UNTRAINED:
        weights = UNTRAINED
    elif not (file := user_path(weights)).is_file():
        raise InputError(f"--weights {weights} is not a file. Give a safetensors or PyTorch file, or 'none'.")
    else:
        weights = str(file.absolute())
    versions = (_DESCRIPTION_VERSION, importlib.metadata.version("open_clip_torch" if clip.is_clip(name) else "timm"))
    key = digest(versions, name, features, weights, recipe.image_size, recipe.freeze)
    memo = cache_folder("backbones") / f"{key}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads(memo.read_bytes())
        known = Backbone(**content["backbone"] | {"crops": (WHOLE_IMAGE,)})
        # One whose weights were never fetched is good enough for a dry run.
        if content["stamp"] == _stamp(known.weights_file) and not (download and known.weights_hash == NOT_FETCHED):
            return known
    backbone = _measure(name, features, recipe, weights, download)
    write_json(memo, {"stamp": _stamp(backbone.weights_file), "backbone": dataclasses.asdict(backbone)})
    return backbone


def _stamp(file: str | None) -> list[int]:
    status = Path(file).stat() if file else None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns] if status else []


def _measure(name: str, kind: str, recipe: Recipe, weights: str | None, download: bool) -> Backbone:
    from torch.utils.flop_counter import FlopCounterMode

    def run(part: torch.nn.Module | None, inputs: Tensor) -> tuple[Tensor, int]:
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            return part(inputs) if part else inputs, counter.get_total_flops()

    if clip.is_clip(name):
        from .clip_catalogue import find_entry

        name = find_entry(name).name
    try:
        model = _create(name, recipe.image_size, 0, weights == UNTRAINED)
        blank = torch.zeros(1, 3, recipe.image_size, recipe.image_size)
        kind = _kind_of_features(model, name, kind, blank)
        file, content_hash = None, UNTRAINED
        if weights != UNTRAINED:
            repository = dinov2.REPOSITORY if name in dinov2.NAMES else model.pretrained_cfg.get("hf_hub_id")
            files = clip.WEIGHT_FILES if clip.is_clip(name) else TIMM_FILES
            file = Path(weights) if weights else fetch_weights(name, repository, files, download)
            content_hash = NOT_FETCHED
        if file and download and not weights and clip.is_siglip(name):
            fetch_siglip_tokeniser()  # now, since the workers may have no network
        if file:
            content_hash = load_weights(model, file, name, kind == _POOLED)
        encoder = model.image_tower(kind == _VALUES) if clip.is_clip(name) else model
        parts = cut(encoder, recipe.freeze, recipe.image_size, kind == _POOLED)
        trained_parameters = sum(parameter.numel() for parameter in encoder.parameters() if parameter.requires_grad)
        features, frozen_flops = run(parts.frozen, blank)
        activations = _activations(parts.trained, features) if parts.trained else 0
        model.requires_grad_(False)
        features, trained_flops = run(parts.trained, features)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"{name} cannot run on images of {recipe.image_size} px ({describe(error)}). Change --set image_size."
        ) from error
    return Backbone(
        name=name if kind == MEAN else f"{name}:{kind}",
        image_size=recipe.image_size,
        freeze=recipe.freeze,
        weights_file=str(file) if file else None,
        weights_hash=content_hash,
        mean=list(model.pretrained_cfg["mean"]),
        std=list(model.pretrained_cfg["std"]),
        map_shape=list(parts.layout.to_map(features).shape[1:]),
        frozen_flops=frozen_flops,
        trained_flops=trained_flops,
        trained_parameters=trained_parameters,
        activations=activations,
        layers=sum(not any(module.children()) for module in encoder.modules()),
    )


def _kind_of_features(model: Any, name: str, asked: str, images: Tensor) -> str:
    """The kind that was asked for, if the model has it, or else its best."""
    if hasattr(model, "forward_head"):
        with torch.no_grad():
            features = model.eval().forward_features(images)
        kinds = [_POOLED, MEAN] if isinstance(features, Tensor) else [_POOLED]
        best = _POOLED if needs_head(model, features) else MEAN
    else:
        has_attention_pool = clip.is_resnet(name) or clip.is_siglip(name)
        best = _VALUES if clip.is_clip(name) and not has_attention_pool else MEAN
        kinds = [best, MEAN]
    if asked and asked not in kinds:
        raise InputError(f"{name} has no features of the kind '{asked}'. Drop ':{asked}'.")
    return asked or best


def _activations(stages: torch.nn.Module, inputs: Tensor) -> int:
    weights = {value.untyped_storage().data_ptr() for value in (*stages.parameters(), *stages.buffers())}
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        saved.setdefault(tensor.untyped_storage().data_ptr(), tensor.detach())
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        stages(inputs.clone())
    return sum(tensor.numel() for address, tensor in saved.items() if address not in weights)


def _create(name: str, image_size: int, seed: int, is_untrained: bool) -> Any:
    with torch.random.fork_rng(devices=[]):
        # A head builds CLIP's text encoder apart and knows no seed, so there is one untrained CLIP for all seeds.
        torch.default_generator.manual_seed(seed_for(0 if clip.is_clip(name) else seed, "backbone"))
        if clip.is_clip(name):
            from .clip_model import Clip, NoRandomWeights, Siglip

            with nullcontext() if is_untrained else NoRandomWeights():
                return Siglip(name, image_size) if clip.is_siglip(name) else Clip(name, image_size)
        return SmallNetwork() if name == SMALL_NETWORK else _create_with_timm(name, image_size)


def _create_with_timm(name: str, image_size: int) -> Any:
    import timm

    architecture = dinov2.ARCHITECTURE if name in dinov2.NAMES else name
    pretrained = timm.list_pretrained()
    if not timm.is_model(architecture) or ("." in architecture and architecture not in pretrained):
        near = difflib.get_close_matches(name, [*pretrained, *timm.list_models(), dinov2.NAMES[0], SMALL_NETWORK])
        raise InputError(
            f"Unknown backbone '{name}'. "
            + (f"Did you mean {' or '.join(near)}? " if near else "")
            + f"Valid choices: {SMALL_NETWORK}, {dinov2.NAMES[0]}, the names in timm.list_models(), and CLIPs such as "
            "clip-rn50.openai."
        )
    config = timm.get_pretrained_cfg(architecture)
    size = {"img_size": image_size} if config and config.fixed_input_size else {}
    return timm.create_model(architecture, pretrained=False, num_classes=0, **size)
