import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.special import expit

import plbench
from plbench.base.annotation import Annotation, find_annotation
from plbench.data.settings import block_diagonal
from plbench.methods.annotation_likelihood import AnnotationLikelihood
from plbench.methods.terms import minimise_penalised
from plbench.results.reading import read_results
from tests.helpers import PROBE, tiny_grid

LOGITS = np.random.default_rng(0).normal(size=6) * 2
BLOCKS = ((0,), (1, 2), (3,), (4, 5))
SINGLES = tuple((column,) for column in range(6))


def enumerated(outcomes):
    """The probability of each row of visible labels, from the masks and chances that `outcomes` gives for a truth."""
    chances, probabilities = Counter(), 1 / (1 + np.exp(-LOGITS))
    for truth in map(np.array, itertools.product((1, -1), repeat=len(LOGITS))):
        for mask, chance in outcomes(truth):
            chances[tuple(truth * mask)] += chance * np.where(truth == 1, probabilities, 1 - probabilities).prod()
    return chances


def draws(blocks, per_image, share=1.0):
    drawn = list(itertools.combinations(blocks, min(per_image, len(blocks))))
    return [(np.isin(range(len(LOGITS)), sum(chosen, ())), share / len(drawn)) for chosen in drawn]


def with_a_positive(blocks, truth):
    return [block for block in blocks if (truth[list(block)] == 1).any()]


def likelihoods(annotation, rows):
    labels = torch.tensor(list(rows), dtype=torch.float32)
    loss = AnnotationLikelihood(annotation, labels.numpy().astype(np.int8))
    return [float(torch.exp(-loss(torch.tensor(LOGITS).float()[None], row[None]))) for row in labels]


@pytest.mark.parametrize("blocks", [BLOCKS, SINGLES, BLOCKS[:3]])
@pytest.mark.parametrize("per_image", [1, 2, 3])
def test_drawn_blocks_have_the_probability_that_enumeration_gives(blocks, per_image):
    chances = enumerated(lambda truth: draws(with_a_positive(blocks, truth), per_image))
    annotation = Annotation(blocks, per_image, by_positive=1)
    assert likelihoods(annotation, chances) == pytest.approx(list(chances.values()), rel=1e-4)


def test_so_have_blocks_of_which_some_were_drawn_regardless():
    chances = enumerated(lambda truth: draws(with_a_positive(BLOCKS, truth), 1, 0.7) + draws(BLOCKS, 1, 0.3))
    chances = {row: chance for row, chance in chances.items() if 1 in row}  # the others' term is a constant
    found = likelihoods(Annotation(BLOCKS, by_positive=0.7), chances)
    assert found == pytest.approx(list(chances.values()), rel=1e-4)


@pytest.mark.parametrize(("present", "absent", "skipped"), [(0.7, 0.05, 0), (0.3, 0, 0), (0.5, 0.2, 0.4)])
def test_so_have_labels_kept_at_two_rates(present, absent, skipped):
    masks = np.array(list(itertools.product((0, 1), repeat=len(LOGITS))))

    def outcomes(truth):
        rates = np.where(truth == 1, present, absent)
        chances = (1 - skipped) * np.where(masks, rates, 1 - rates).prod(axis=1)
        return [(masks[0], skipped), *zip(masks[chances > 0], chances[chances > 0], strict=True)]

    chances = enumerated(outcomes)
    found = likelihoods(Annotation(keep_present=present, keep_absent=absent, skipped=skipped), chances)
    # Rows that were not skipped lack a constant factor.
    expected = [chance / (1 - skipped * any(row)) for row, chance in chances.items()]
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("annotation", [Annotation(BLOCKS), Annotation(random_sample=True)])
def test_blanks_that_say_nothing_leave_the_cross_entropy_of_the_known_labels(annotation):
    probabilities = 1 / (1 + np.exp(-LOGITS))
    assert likelihoods(annotation, [[0, 1, -1, 0, 0, 0]]) == pytest.approx([probabilities[1] * (1 - probabilities[2])])


def test_the_quadrature_holds_with_many_positives():
    labels, logits = torch.eye(80)[:1], torch.where(torch.arange(80) < 30, 30.0, -30.0)[None]
    loss = AnnotationLikelihood(Annotation(tuple((column,) for column in range(80)), by_positive=1), labels.numpy())
    assert float(torch.exp(-loss(logits, labels))) == pytest.approx(1 / 30, rel=0.01)


def logistic_world(rng, images):
    """Labels that are independent given the features, with their true probabilities."""
    features = rng.normal(size=(images, 4))
    probabilities = expit(features @ rng.normal(size=(4, 6)) * 1.5 + np.linspace(-3, 0, 6))
    return features, probabilities, np.where(rng.random((images, 6)) < probabilities, 1, -1).astype(np.int8)


def fitted(features, labels, annotation):
    """The probabilities of a logistic regression under this loss, and the loss."""
    inputs, weight = torch.tensor(np.c_[features, np.ones(len(features))]).float(), torch.zeros(5, 6)
    loss, labels = AnnotationLikelihood(annotation, labels), torch.tensor(labels).float()
    terms = [(weight.requires_grad_(), 0.01, torch.tensor(len(labels) / 20)), *loss.penalised()]
    minimise_penalised(lambda: loss(inputs @ weight, labels), terms, 60)
    return (inputs @ weight).sigmoid().detach().numpy(), loss


@pytest.mark.parametrize(("blocks", "per_image"), [(BLOCKS, 1), (BLOCKS, 2), (SINGLES, 1)])
def test_it_recovers_the_true_probabilities_where_ignoring_blanks_does_not(blocks, per_image):
    rng = np.random.default_rng(0)
    features, probabilities, truth = logistic_world(rng, 4000)
    labels = block_diagonal(truth, rng=rng, blocks=list(map(np.array, blocks)), per_image=per_image)
    ours, ignoring = (fitted(features, labels, Annotation(blocks, per_image, share))[0] for share in (1, 0))
    assert abs(ours - probabilities).mean() < 0.025 and abs(ignoring - probabilities).mean() > 0.15


@pytest.mark.parametrize(("present", "absent"), [(0.7, 0.07), (0.3, 0.3), (0.4, 0), (0.2, 0.6)])
def test_it_estimates_the_keep_rates(present, absent):
    rng = np.random.default_rng(0)
    features, probabilities, truth = logistic_world(rng, 4000)
    labels = truth * (rng.random(truth.shape) < np.where(truth == 1, present, absent))
    found, loss = fitted(features, labels, Annotation())
    assert [rates.mean().item() for rates in loss.pattern.rates()] == pytest.approx([present, absent], abs=0.04)
    assert abs(found - probabilities).mean() < 0.03


def test_a_wrong_process_biases_the_number_of_tags_in_the_expected_direction():
    rng = np.random.default_rng(0)
    features, _, truth = logistic_world(rng, 1000)
    members, assumed = Annotation(BLOCKS).members(6).toarray(), Annotation(BLOCKS, by_positive=1, skipped=0.1)
    regardless = (truth * members[rng.integers(4, size=len(truth))]).astype(np.int8)
    two_blocks = block_diagonal(truth, rng=rng, blocks=list(map(np.array, BLOCKS)), per_image=2)
    one_block = block_diagonal(truth, rng=rng, blocks=list(map(np.array, BLOCKS)))

    def tags(labels, annotation):
        return fitted(features, labels, annotation)[0].sum() / (truth == 1).sum()

    assert tags(regardless, assumed) < 0.9 and tags(one_block, Annotation(BLOCKS, 2, by_positive=1)) < 0.7
    assert tags(two_blocks, assumed) > 1
    assert tags(regardless, find_annotation(regardless)) == pytest.approx(1, abs=0.08)


@pytest.mark.slow
def test_it_is_batched_and_combines_and_its_cell_has_the_annotation_in_its_id(tmp_path):
    methods, clip = "annotation-likelihood,text-prior+annotation-likelihood,an", {"backbone": "clip-vit-tiny"}
    frame = tiny_grid(tmp_path, methods, "bdl,single-positive", recipe="probe", sweep={"lr": [1e-3, 1e-2]}, **clip)
    assert set(frame["status"]) == {"done"}
    for record in read_results([tmp_path]):
        assert (record.method.annotation is None) == (record.method.name == "an")
        told_otherwise = record.model_copy(update={"method": record.method.model_copy(update={"annotation": "0"})})
        assert record.hash == record.id != told_otherwise.hash
        assert record.method.name != "annotation-likelihood" or record.environment["loss"] == "batched"


@pytest.mark.slow
def test_a_head_that_is_built_from_the_annotation_is_exported_with_it(tmp_path, command):
    class ByBlock(torch.nn.Module):
        def __init__(self, num_features, num_classes, annotation):
            super().__init__()
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(num_features, len(annotation.blocks)),
                torch.nn.Linear(len(annotation.blocks), num_classes),
            )

        def forward(self, features):
            return self.layers(features)

    plbench.register_method("by-block", head=ByBlock, pooled=True, mixable=False)(AnnotationLikelihood)
    tiny_grid(tmp_path / "runs", "by-block", "bdl", **PROBE)
    assert command("export", tmp_path / "runs", "--out", tmp_path / "model", "--devices", "cpu")[0] == 0
    assert plbench.load_model(tmp_path / "model").classes
