"""96 `probe` cells of mixed methods on a warm cache: the whole command against the baseline, and one step."""

import functools
import itertools
import statistics
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

import plbench
from plbench.launch.devices import read_devices
from plbench.launch.execution import build_stream
from plbench.planning.cells import Cell
from plbench.planning.plan import plan_cells
from plbench.suites.description import Grid
from plbench.training.hardware import usable_cores, using_threads
from plbench.training.ranks import Ranks
from plbench.training.streams import Need, Resources

from .common import MIXED_METHODS, PLBENCH, cohort_of, data_parser, in_turns, report, run, seconds, wait_for_device
from .peer import Items, train_cell

_POOLED = Need(maps=False, strong_view=False)


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--step-only", action="store_true", help="skip the whole command, whose baseline takes minutes")
    options = parser.parse_args()
    cells = plan_cells(Grid(methods=MIXED_METHODS, datasets=["coco2014"], seeds=[0, 1, 2], data_root=options.data_root))
    time_step([cell for cell in cells if cell.seed == 0])  # it fills the cache too
    if options.step_only:
        return
    command = [*PLBENCH, "run", "--methods", ",".join(MIXED_METHODS), "--seeds", "0,1,2", "--datasets", "coco2014"]
    ours, baseline, scores = [], 0.0, list[float]()
    for seed in range(3):  # in turns, since a shared machine's speed drifts over minutes
        with TemporaryDirectory() as out:
            ours.append(seconds(functools.partial(run, [*command, "--data-root", options.data_root, "--out", out])))
            our_score = plbench.load_results(out)["mAP"].mean()
        baseline += time_baseline([cell for cell in cells if cell.seed == seed], scores)
    title = f"{len(cells)} cells (plbench took {', '.join(f'{time:.0f}' for time in ours)} s)"
    report(title, ("baseline", baseline), ("plbench's median", statistics.median(ours)))
    print(f"Mean mAP: baseline {statistics.fmean(scores):.1f}, plbench {our_score:.1f}")


def time_baseline(cells: Sequence[Cell], scores: list[float]) -> float:
    """Its features are in memory before the clock starts. Loader processes would only slow it."""
    device = read_devices(None, 1).first
    stream = build_stream(cells[:1], Ranks(device), Resources(threads=1))
    train, test = (
        torch.cat([batch.inputs[_POOLED] for batch in stream.scoring_batches(part, [_POOLED])]).cpu()
        for part in ("train", "test")
    )

    def train_all() -> None:
        for cell in cells:
            head = nn.Linear(train.shape[1], cell.mask.labels.shape[1])
            nn.init.zeros_(head.weight)
            nn.init.constant_(head.bias, cell.recipe.initial_bias)
            items = Items(train.__getitem__, cell.mask.labels), Items(test.__getitem__, cell.data.dataset.test.labels)
            scores.append(train_cell(cell, nn.Identity(), head, *items, loaders=0, device=device))

    with using_threads(usable_cores()):
        return seconds(train_all)


def time_step(cells: Sequence[Cell]) -> None:
    """A step includes slicing the batch, the optimiser, the EMA and the diagnostics' reports."""
    with cohort_of(cells, threads=1) as cohort:
        batches = cohort.batches()
        step = cohort.next_step(next(batches))
        features, learners = step.inputs[_POOLED], cohort.learners
        weights = torch.cat([learner.network.classifier.weight.detach() for learner in learners]) + 0.01
        gradients = torch.randn(len(features), len(weights), device=features.device)
        weight_gradients = torch.empty_like(weights)
        logits = [(piece - 2).contiguous() for piece in gradients.chunk(len(learners), dim=1)]

        def whole_step() -> None:
            cohort.train_step(next(batches))
            wait_for_device()

        def products() -> Tensor:
            torch.mm(gradients.T, features, out=weight_gradients)
            outputs = features @ weights.T
            wait_for_device()
            return outputs

        def losses() -> None:
            for learner, own in zip(learners, logits, strict=True):
                labels = step.labels[id(learner.spec.labels)]
                learner.objective(own.detach().requires_grad_(), labels, epoch=1, indices=step.indices).backward()
            wait_for_device()

        for batch in itertools.islice(batches, 4):
            cohort.train_step(batch)
        whole, *parts = (1000 * time / len(cells) for time in in_turns([whole_step, products, losses], 31))
    title = f"A step of {len(cells)} stacked cells on one thread (products {parts[0]:.3f}, losses {parts[1]:.3f})"
    report(title, ("step", whole), ("products and losses", sum(parts)), "ms a cell")


if __name__ == "__main__":
    main()
