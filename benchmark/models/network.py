"""The part of a model that one cell trains."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .stages import CutBackbone


class Network(nn.Module):
    """The backbone's unfrozen stages, if any, and either a linear classifier or a method's own head.

    With a pooling rule the classifier runs at every position, as a 1×1 convolution, and the rule turns the class maps
    into logits. Without one it runs on the mean feature, which is the same as taking the maps' mean.
    """

    def __init__(
        self,
        backbone: CutBackbone,
        classifier: nn.Linear | None,
        pool: Callable[[Tensor], Tensor] | None,
        dropout: float,
        head: nn.Module | None = None,
        extra_outputs: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.stages = copy.deepcopy(backbone.trained)
        self.classifier: Any = classifier
        self.head, self.extra_outputs = head, extra_outputs
        self.last_stage = tuple(f"stages.{name}" for name in backbone.last_stage)
        self.layout, self.pool, self.dropout = backbone.layout, pool, dropout
        self.keeps_statistics = backbone.keeps_statistics

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.stages.modules() if self.stages and self.keeps_statistics else ():
            if isinstance(layer, _BatchNorm):
                layer.training = False  # `eval` would also stop the dropout that timm's layers hold
        return self

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        """`inputs` are what the frozen part gives, or pooled features [B, D]. The result has at least "logits"."""
        features, extras = self.features(inputs), {}
        if "features" in self.extra_outputs:
            precise = features.to(torch.promote_types(features.dtype, torch.float32))
            extras["features"] = precise.mean(dim=(2, 3)) if features.ndim == 4 else precise.clone()
        if self.head is not None:
            return extras | head_outputs(self.head, self._dropped(self.head_inputs(features)))
        with torch.autocast(inputs.device.type, enabled=False):  # half-precision logits would tie
            if "maps" in self.extra_outputs and self.training:
                by_position = features.to(self.classifier.weight.dtype).permute(0, 2, 3, 1)
                extras["maps"] = self.classifier(by_position).permute(0, 3, 1, 2)
            return {"logits": self.logits(self.classifier(self.classifier_inputs(features))), **extras}

    def features(self, inputs: Tensor) -> Tensor:
        # Copied because the cohort shares `inputs`, and a stage or a head may begin with an operation in place.
        inputs = inputs.clone() if self.stages or self.head is not None else inputs
        return self.layout.to_map(self.stages(inputs) if self.stages else inputs)

    def head_inputs(self, features: Tensor) -> Tensor:
        """Of maps, a head may take its own summary or the mean. From the cache it gets those in place of maps."""
        head: Any = self.head
        if features.ndim == 4 and hasattr(head, "summarise"):
            return head.summarise(features)
        return features.float().mean(dim=(2, 3)) if features.ndim == 4 and getattr(head, "pooled", False) else features

    def classifier_inputs(self, features: Tensor) -> Tensor:
        """[B, H, W, D] with a pooling rule, [B, D] without."""
        features = features.to(self.classifier.weight.dtype)
        if features.ndim == 4:
            features = features.permute(0, 2, 3, 1) if self.pool else features.mean(dim=(2, 3))
        return self._dropped(features)

    def logits(self, outputs: Tensor) -> Tensor:
        return self.pool(outputs.permute(0, 3, 1, 2)) if self.pool else outputs

    def _dropped(self, features: Tensor) -> Tensor:
        return F.dropout(features.contiguous(), self.dropout) if self.dropout and self.training else features


def head_outputs(head: nn.Module, features: Tensor) -> dict[str, Tensor]:
    """What a head gives, by name and in at least float32."""
    result = head(features)
    outputs = result if isinstance(result, Mapping) else {"logits": result}
    if "logits" not in outputs or not all(
        isinstance(value, Tensor) and value.shape[:1] == features.shape[:1] for value in outputs.values()
    ):
        raise TypeError('A head returns logits [B, C], or a dict of "logits" and other tensors with a row an image.')
    return {
        name: value.to(torch.promote_types(value.dtype, torch.float32)) if value.is_floating_point() else value
        for name, value in outputs.items()
    }
