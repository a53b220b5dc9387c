"""LogicMix and the generalized robust loss."""

import numpy as np
import pytest
import torch

from plbench import InputError
from plbench.methods.logicmix import logical_or, mix
from tests.helpers import plan
from tests.references import assert_close, build, leaf, reference

GR_LOSS, LOGICMIX = reference("gr_loss"), reference("logicmix")


@pytest.mark.parametrize("case", GR_LOSS["cases"])
def test_gr_loss_matches_its_authors_through_the_schedule(case):
    objective, _ = build("gr-loss", GR_LOSS["labels"], case["params"], num_epochs=GR_LOSS["num_epochs"])
    logits = leaf(GR_LOSS["logits"])
    loss = objective(logits, torch.tensor(GR_LOSS["labels"]), epoch=case["epoch"], indices=torch.arange(4))
    loss.backward()
    assert_close(loss, case["loss"], rtol=1e-5)  # the authors add 1e-7 inside a logarithm
    assert_close(logits.grad, case["grad_logits"], rtol=1e-4)


def test_gr_loss_gives_a_known_negative_plain_cross_entropy():
    objective, _ = build("gr-loss", [[-1, 1]])
    loss = objective(leaf([[np.log(3), 0]]), torch.tensor([[-1, 1]]), epoch=4, indices=torch.arange(1))
    assert_close(loss, (np.log(4) + np.log(2)) / 2)


def mixed_loss(objective, logits, weights, labels, epoch=0):
    objective._mix = lambda labels: (weights, logical_or(weights, labels))
    return objective(logits, objective.mix(labels)[1], epoch=epoch, indices=torch.arange(len(labels)))


def test_logicmix_joins_labels_as_its_authors_do():
    joined = logical_or(torch.tensor(LOGICMIX["weights"]), torch.tensor(LOGICMIX["labels"]).float())
    assert joined.tolist() == LOGICMIX["mixed_labels"]


@pytest.mark.parametrize("case", LOGICMIX["cases"])
def test_logicmix_loss_matches_its_authors(case):
    objective, _ = build("logicmix", LOGICMIX["labels"], case["params"])
    logits, labels = leaf(LOGICMIX["logits"]), torch.tensor(LOGICMIX["labels"])
    loss = mixed_loss(objective, logits, torch.tensor(LOGICMIX["weights"]), labels)
    loss.backward()
    assert_close(loss, case["loss"])
    assert_close(logits.grad, case["grad_logits"])


@pytest.mark.parametrize("seed", range(10))
def test_a_mixture_is_a_mean_that_includes_its_image_and_its_labels_are_the_largest_of_its_parts(seed):
    torch.manual_seed(seed)
    labels = torch.randint(-1, 2, (1 + seed, 9)).float()
    weights, mixed = mix(labels, probability=0.8, fewest_images=2, most_images=4)
    assert_close(weights.sum(1), 1)
    assert (weights.diagonal() >= 1 / 4).all()
    assert mixed.tolist() == [labels[row > 0].amax(0).tolist() for row in weights]


def test_half_of_the_images_are_mixed_in_twos_and_threes():
    torch.manual_seed(0)
    parts = (1 / mix(torch.zeros(2000, 1))[0].diagonal()).round().long()
    assert_close(parts.bincount() / 2000, [0, 0.5, 0.25, 0.25], atol=0.04)


def test_logicmix_fills_in_only_unknown_labels_before_mixing_and_forgets_them_each_epoch():
    labels, indices = torch.tensor([[0.0, 0, -1, 0], [-1, -1, -1, 0]]), torch.arange(2)
    objective, _ = build("logicmix", labels.numpy(), {"pseudo_label_epoch": 1})
    weights = torch.tensor([[0.5, 0.5], [0, 1]])

    def targets(epoch, scores):
        objective.call_hook("before_epoch", epoch, lambda: [(indices, labels, {"logits": torch.tensor(scores)})])
        logits = leaf(np.zeros((2, 4)))
        mixed_loss(objective, logits, weights, labels, epoch).backward()
        return (-logits.grad.sign()).tolist()

    confident, without = [[5.0, -5, 5, -5], [5, 5, 5, -4]], [[0, 0, -1, 0], [-1, -1, -1, 0]]
    assert targets(0, confident) == without
    assert targets(1, confident) == [[1, -1, -1, 0], [-1, -1, -1, 0]]
    assert targets(2, [[0.0] * 4] * 2) == without


@pytest.mark.parametrize("name", ["logicmix", "logicmix+an"])
def test_an_empty_range_of_images_stops_the_run(name):
    with pytest.raises(InputError, match="fewest_images"):
        plan([name], {"logicmix.fewest_images": 4})
