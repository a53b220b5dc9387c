"""HPL trusts an unknown label as a negative only while its probability is at most a threshold.

APL moves each class's threshold with how well its known positives are predicted. The authors published no code.
"""

import torch
from torch import Tensor, nn

from plbench import About, Count, InputError, NonNegative, PositiveCount, Probability, Report, register_method
from plbench.methods.asl import GAMMA_NEG, GAMMA_POS, exponents, focused_loss
from plbench.methods.selective import GAMMA_UNKNOWN
from plbench.methods.terms import positives, unknowns

_PAPER = About(url="https://doi.org/10.1145/3664647.3680793")
# Other datasets take NUS-WIDE's range, which lies between the paper's other two.
TAU_BOTTOM, TAU_TOP = 0.6, 0.9
_RANGES = {"voc": (0.65, 0.85), "coco": (0.25, 0.9), "nuswide": (TAU_BOTTOM, TAU_TOP)}


@register_method(
    "hpl",
    title="HPL",
    revision=1,
    dataset_defaults={family: {"tau": (bottom + top) / 2} for family, (bottom, top) in _RANGES.items()},
    search={"tau": (0.3, 0.95)},
    about=About(
        url=_PAPER.url,
        defaults="The paper's exponents. It gives no threshold, so `tau` is the middle of APL's range.",
        verified="equations",
    ),
)
def hard_pseudo_labels(
    logits: Tensor,
    labels: Tensor,
    *,
    report: Report,
    tau: Probability = (TAU_BOTTOM + TAU_TOP) / 2,
    gamma_pos: NonNegative = GAMMA_POS,
    gamma_neg: NonNegative = GAMMA_NEG,
    gamma_unknown: NonNegative = GAMMA_UNKNOWN,
    clip: Probability = 0.0,
    detach_focal: bool = True,
) -> Tensor:
    """P-ASL without the unknown labels whose probability is above a fixed threshold."""
    ignored = (logits.sigmoid() > tau) * unknowns(labels)  # Eq. 9
    report(ignored=ignored)
    gamma = exponents(labels, gamma_pos, gamma_neg, gamma_unknown)
    return focused_loss(logits, positives(labels), gamma, clip, detach_focal, ignored)  # Eq. 10


@register_method(
    "apl",
    title="APL",
    revision=1,
    dataset_defaults={family: {"tau_bottom": bottom, "tau_top": top} for family, (bottom, top) in _RANGES.items()},
    search={"tau_bottom": (0.1, 0.7), "tau_top": (0.7, 0.95)},
    about=About(
        url=_PAPER.url,
        citation=f"{_PAPER.citation} Not the APL of Zhou et al. (2022), which is asymmetric pseudo-labelling.",
        defaults="The paper's for VOC, COCO and NUS-WIDE; other data takes NUS-WIDE's.",
        verified="equations",
        departures=(
            "Where the paper is silent: thresholds come from the banks before the batch is pushed, a class with no "
            "positive in the batch pushes nothing, and an empty bank gives the bottom threshold.",
        ),
    ),
)
class AdaptivePseudoLabels(nn.Module):
    """HPL with a threshold for each class, which rises as the class is learned.

    The warm-up epochs run HPL at `warmup_tau`; None means `tau_bottom`.
    """

    def __init__(
        self,
        *,
        num_classes: int,
        tau_bottom: Probability = TAU_BOTTOM,
        tau_top: Probability = TAU_TOP,
        bank_length: PositiveCount = 400,
        warmup_epochs: Count = 1,
        warmup_tau: Probability | None = None,
    ) -> None:
        super().__init__()
        if tau_bottom > tau_top:
            raise InputError(f"apl.tau_bottom ({tau_bottom}) is above apl.tau_top ({tau_top}). Lower the first.")
        self.tau_bottom, self.tau_top, self.warmup_epochs = tau_bottom, tau_top, warmup_epochs
        self.warmup_tau = tau_bottom if warmup_tau is None else warmup_tau
        self.banks = nn.Buffer(torch.zeros(num_classes, bank_length))  # a ring for each class
        self.pushes = nn.Buffer(torch.zeros(num_classes, dtype=torch.long))

    def thresholds(self, epoch: int) -> Tensor:
        if epoch < self.warmup_epochs:
            return self.banks.new_zeros(self.pushes.shape) + self.warmup_tau
        learned = self.banks.sum(dim=-1) / self.pushes.clamp(1, self.banks.shape[-1])  # Eq. 11
        return self.tau_bottom + (self.tau_top - self.tau_bottom) * learned  # Eq. 12

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        epoch: int,
        report: Report,
        gamma_pos: NonNegative = GAMMA_POS,
        gamma_neg: NonNegative = GAMMA_NEG,
        gamma_unknown: NonNegative = GAMMA_UNKNOWN,
        clip: Probability = 0.0,
        detach_focal: bool = True,
    ) -> Tensor:
        probabilities = logits.detach().sigmoid()
        ignored = (probabilities > self.thresholds(epoch)) * unknowns(labels)  # Eq. 13
        report(ignored=ignored)
        self._push(probabilities, positives(labels))
        gamma = exponents(labels, gamma_pos, gamma_neg, gamma_unknown)
        return focused_loss(logits, positives(labels), gamma, clip, detach_focal, ignored)  # Eq. 10

    def _push(self, probabilities: Tensor, positive: Tensor) -> None:
        """Each class with a positive in the batch adds their mean probability to its bank."""
        counts = positive.sum(dim=0)
        means = ((probabilities * positive).sum(dim=0) / counts).to(self.banks.dtype)
        slots = torch.arange(len(counts), device=counts.device), self.pushes % self.banks.shape[1]
        self.banks[slots] = torch.where(counts > 0, means, self.banks[slots])
        self.pushes.add_(counts > 0)
