"""CNN-RNN writes out an image's labels one at a time, the most frequent class first, and then an end sign.

An LSTM over the labels so far and the image meet in the space of the label embeddings, where the next label is scored.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import About, Labels, PositiveCount, register_method
from plbench.methods.terms import in_float32, positives
from plbench.toolkit import count_by_class

ABOUT = About(
    url="https://arxiv.org/abs/1604.04573",
    defaults="Ours. The model follows the paper's section 3; its sizes were not checked against the paper, and no code "
    "by its authors was found.",
    departures=(
        "The paper predicts one path of labels, and mAP needs a score for each class. Here that is the probability "
        "that the class is on the path, estimated by a beam search that never repeats a label.",
        "Only positives are written out, so known negatives and unknown labels are both treated as absent.",
        "The LSTM has the usual sigmoid gates and tanh, where the paper names ReLU for all of its activations.",
        "A path stops at `max_labels`, so an image with more positives trains on its most frequent ones.",
        "The recipe sets the optimiser and what is frozen; the paper uses RMSProp on a frozen network.",
    ),
    verified="equations",
    check_with={"hidden": 16, "max_labels": 4},
)

State = tuple[Tensor, Tensor]


class LabelDecoder(nn.Module):
    """Tokens 0 to C - 1 are the classes, C is the end sign and C + 1 the start sign."""

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        embedding: PositiveCount = 64,
        hidden: PositiveCount = 512,
        max_labels: PositiveCount = 20,
        beam: PositiveCount = 5,
    ) -> None:
        super().__init__()
        self.end, self.beam, self.max_labels = num_classes, beam, min(max_labels, num_classes + 1)
        self.embeddings = nn.Parameter(torch.randn(num_classes + 2, embedding) * embedding**-0.5)
        self.from_label, self.from_state = nn.Linear(embedding, 4 * hidden), nn.Linear(hidden, 4 * hidden, bias=False)
        self.project_image = nn.Linear(num_features, embedding)
        self.project_state = nn.Linear(hidden, embedding, bias=False)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """`image` [B, E] is the image in the joint space. In training the logits are only the first step's."""
        image = in_float32(self.project_image, features)
        with torch.no_grad():
            logits = in_float32(self.first_step if self.training else self.search, image)
        return {"logits": logits, "image": image}

    def first_step(self, image: Tensor) -> Tensor:
        return self.scores(image, self.begin(image)[0])[:, :-1]

    def begin(self, image: Tensor) -> State:
        """The state after the start sign, which is one row for all images."""
        blank = image.new_zeros(1, self.from_state.in_features)
        return self.advance(torch.full((1,), self.end + 1, device=image.device), (blank, blank))

    def advance(self, tokens: Tensor, state: State) -> State:
        # Written out, since nn.LSTMCell takes only rows [B, E], and the search has several paths an image.
        gates = self.from_label(F.embedding(tokens, self.embeddings)) + self.from_state(state[0])  # equations 2 and 3
        write, keep, content, show = gates.chunk(4, dim=-1)
        cell = keep.sigmoid() * state[1] + write.sigmoid() * content.tanh()
        return show.sigmoid() * cell.tanh(), cell

    def scores(self, image: Tensor, output: Tensor) -> Tensor:
        """[..., C + 1]: the logits of the next token. Equations 4 and 5."""
        return F.linear((self.project_state(output) + image).relu(), self.embeddings[:-1])

    def search(self, image: Tensor) -> Tensor:
        """[B, C]: the logit of each class being on the path. Exact if the beam holds every path."""
        image, state = image[:, None], self.begin(image)
        state = (state[0].expand(image.shape[0], 1, -1), state[1].expand(image.shape[0], 1, -1))
        mass = torch.ones_like(image[..., 0])  # [B, paths]: the probability of the paths that have not ended
        unused = mass[..., None].expand(-1, -1, self.end)  # [B, paths, C]: 0 for the labels on a path
        on_path = torch.zeros_like(unused[:, 0])
        classes = torch.arange(self.end, device=image.device)
        for length in range(1, self.max_labels + 1):
            barred = F.pad(unused - 1, (0, 1)) * 1e30
            longer = mass[..., None] * (self.scores(image, state[0]) + barred).softmax(-1)[..., :-1]
            # The kept paths stand in for the dropped ones, so they can claim more of a class than is left of it.
            claimed = (mass[..., None] * unused).sum(1)
            on_path = on_path + longer.sum(1) * ((1 - on_path) / claimed.clamp(min=1e-30)).clamp(0, 1)
            if length == self.max_labels:
                break
            mass, best = longer.flatten(1).topk(min(self.beam, longer.shape[1] * self.end))
            mass = mass * (longer.sum(dim=(1, 2)) / mass.sum(1).clamp(min=1e-30))[:, None]
            parents, tokens = (best // self.end)[..., None], best % self.end
            output, cell, unused = (part.gather(1, parents.expand(-1, -1, part.shape[-1])) for part in (*state, unused))
            unused = unused * (tokens[..., None] != classes)
            state = self.advance(tokens, (output, cell))
        return on_path.clamp(min=1e-30).log() - (1 - on_path).clamp(min=1e-7).log()


@register_method(
    "cnn-rnn",
    title="CNN-RNN",
    revision=1,
    reduction="mean",
    head=LabelDecoder,
    pooled=True,
    search={"embedding": [64, 128, 256], "hidden": [128, 512]},
    about=ABOUT,
)
class PathLikelihood(nn.Module):
    """An LSTM writes out the positive labels, most frequent first; all other labels count as absent."""

    def __init__(self, *, train_labels: Labels) -> None:
        super().__init__()
        self.order = nn.Buffer(torch.as_tensor(np.argsort(-count_by_class(train_labels, 1), kind="stable")))

    def paths(self, labels: Tensor, length: int) -> Tensor:
        """[B, length]: each image's positives in order, then end signs."""
        end = len(self.order)
        ranks = torch.where(labels.index_select(1, self.order) == 1, torch.arange(end, device=labels.device), end)
        first = F.pad(ranks, (0, 1), value=end).topk(length, largest=False).values
        return F.pad(self.order, (0, 1), value=end)[first]

    def forward(self, logits: Tensor, labels: Tensor, *, outputs: dict[str, Tensor], head: LabelDecoder) -> Tensor:
        # Longest first, so that the paths that still run are always the first rows.
        counts, rows = positives(labels).sum(1).sort(descending=True, stable=True)
        image, paths = outputs["image"][rows], self.paths(labels[rows], head.max_labels)
        state, summed = head.begin(image), image.new_zeros(())
        for step in range(head.max_labels):
            running = counts >= step
            size = int(running.sum()) if running.is_cpu else len(running)  # a GPU would have to wait for the count
            if size == 0:
                break
            if step:
                state = head.advance(paths[:size, step - 1], (state[0][:size], state[1][:size]))
            entropy = F.cross_entropy(head.scores(image[:size], state[0]), paths[:size, step], reduction="none")
            summed = summed + (entropy * running[:size]).sum()
        return summed / len(labels)
