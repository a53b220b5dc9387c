"""HSPNet writes each class's prompt from the CLIP embedding of the group that the class belongs to.

One graph network refines both the groups' embeddings and the classes', and SPLC trains it all.
"""

import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import torch
from torch import Tensor, nn

from plbench import Count, Decline, InputError, NonNegative, PositiveCount, Probability, Report, register_method
from plbench.methods.clip_prompts import PHOTO, CosineHead, Prompts, about_clip, blank_context, filled, require_clip
from plbench.methods.scpnet import GRAPH_IS_COMPUTED, NEGATIVES_STAND, WHEN_FROZEN, GraphNetwork, likeness_graph
from plbench.methods.splc import self_paced_loss_correction
from plbench.toolkit import Backbone, Blocks, read_blocks, some, text_encoder, user_path

_KNOWN_GROUPS = resources.files("plbench.methods") / "hspnet_groups.json"
_NEIGHBOUR_SHARE, _INITIAL_GRAPH_SHARE, _SCALE = 0.75, 0.9, 10.0


class _BlendedGraphNetwork(GraphNetwork):
    def __init__(self, width: int, hidden_width: int, lr_scale: float) -> None:
        super().__init__(width, hidden_width, lr_scale)
        self.share = nn.Parameter(torch.tensor([_INITIAL_GRAPH_SHARE]))

    def forward(self, embeddings: Tensor, graph: Tensor) -> Tensor:
        return self.share * super().forward(embeddings, graph) + (1 - self.share) * embeddings


class HierarchicalPromptHead(CosineHead):
    def __init__(
        self,
        class_names: Sequence[str],
        backbone: Backbone,
        prepared: Mapping[str, Any],
        context_length: PositiveCount = 4,
        neighbour_weight: Probability = 0.2,
        graph_width: PositiveCount = 2048,
        graph_lr_scale: NonNegative = 5.0,
    ) -> None:
        super().__init__(prepared)
        encoder = text_encoder(backbone)
        groups, classes = (encoder.embed(filled(PHOTO, names)) for names in (prepared["groups"], class_names))
        self.groups, self.group_of_class = nn.Buffer(groups), nn.Buffer(torch.tensor(prepared["group_of_class"]))
        self.group_graph, self.class_graph = (
            nn.Buffer(likeness_graph(nodes, int(_NEIGHBOUR_SHARE * len(nodes)), neighbour_weight)[0])
            for nodes in (groups, classes)
        )
        self.network = _BlendedGraphNetwork(encoder.embedding_width, graph_width, graph_lr_scale)
        size = context_length * encoder.width
        self.writer = nn.Sequential(
            nn.Linear(encoder.embedding_width, size),
            nn.ReLU(),
            nn.Linear(size, size),
            nn.Unflatten(1, (context_length, -1)),
        )
        self.prompts = Prompts(encoder, class_names, context_length)
        self.scale = nn.Buffer(torch.tensor(_SCALE))

    def class_side(self) -> dict[str, Tensor]:
        contexts = self.writer(self.network(self.groups, self.group_graph))
        classes = self.network(self.prompts(contexts.index_select(0, self.group_of_class)), self.class_graph)
        return {"classes": classes, "scale": self.scale, "bias": self.bias}


def prepare(
    *, class_names: Sequence[str], backbone: Backbone, context_length: int, groups_file: str | None = None
) -> dict[str, Any]:
    require_clip(backbone, "clip-rn50.openai", blank_context(context_length), class_names, learned=True)
    groups = read_blocks(user_path(groups_file), class_names) if groups_file else _known_groups(class_names)
    homes = {name: [place for place, members in enumerate(groups.values()) if name in members] for name in class_names}
    if strays := [name for name, places in homes.items() if len(places) != 1]:
        raise InputError(f"HSPNet needs each class in exactly one group. In {groups_file}, see to {some(strays)}.")
    require_clip(backbone, "clip-rn50.openai", PHOTO, [*groups, *class_names])
    group_of_class = [homes[name][0] for name in class_names]
    return {"groups": list(groups), "group_of_class": group_of_class, "frozen": backbone.trained_parameters == 0}


def _known_groups(class_names: Sequence[str]) -> Blocks:
    """The first grouping that has every class, without the groups that hold none of them."""
    for groups in json.loads(_KNOWN_GROUPS.read_bytes())["groups"].values():
        if not set(class_names).difference(*groups.values()):
            return {group: members for group, members in groups.items() if set(members).intersection(class_names)}
    raise Decline(
        "it needs the classes in named groups, and knows none for these; give a table with the columns class and "
        "block: --set hspnet.groups_file=FILE"
    )


@register_method(
    "hspnet",
    title="HSPNet",
    revision=2,
    head=HierarchicalPromptHead,
    pooled=True,
    raw_features=True,
    composable=True,
    prepare=prepare,
    dataset_defaults={"voc": {"graph_lr_scale": 7.0}},
    search={"tau": (0.5, 0.9), "graph_lr_scale": (1.0, 10.0, "log")},
    about=about_clip(
        url="https://doi.org/10.1145/3581783.3611988",
        defaults="The authors' for VOC, COCO and NUS-WIDE, with their groups; other data takes COCO's values.",
        departures=(
            "The authors' settings name a later start for SPLC on VOC and NUS-WIDE, and a learning rate for the "
            "network that writes prompts. Their code reads neither, and this follows the code.",
            GRAPH_IS_COMPUTED,
            NEGATIVES_STAND,
            WHEN_FROZEN,
        ),
        check_with={"graph_width": 32, "graph_lr_scale": 1, "neighbour_weight": 0.05},
    ),
)
def hierarchical_prompts(
    logits: Tensor, labels: Tensor, *, epoch: int, report: Report, tau: Probability = 0.6, start_epoch: Count = 1
) -> Tensor:
    """CLIP with prompts written from each class's group, and a graph of classes and groups; SPLC."""
    return self_paced_loss_correction(logits, labels, epoch=epoch, report=report, tau=tau, start_epoch=start_epoch)
