"""ML-Decoder and the graph models, against their authors' code (golden/graph_methods.json) and worked examples."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import plbench
from plbench.base.labels import as_sparse
from plbench.method.objective import Objective, Setup, build_head
from plbench.method.registry import METHODS
from plbench.methods.class_features import Prototypes, conditional_frequencies, contrast
from plbench.methods.ml_gcn import adjacency
from plbench.methods.sst import RecentPositives
from tests.helpers import PROBE, TINY, plan

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/graph_methods.json").read_text())
LABELS = np.array(GOLDEN["labels"], np.int8)  # one unknown an image, so that no random choice is left
NETWORK = {"width": 4, "attention_width": 3}
SIZES = {
    "ml-decoder": {"width": 16, "hidden_width": 7, "decoder_dropout": 0},
    "ml-gcn": {"width": 4},
    **dict.fromkeys(["ssgrl", "dsrb"], NETWORK),
    **{name: {**NETWORK, "prototypes": 2} for name in ("hst", "sarb")},
    "sst": {**NETWORK, "queue_length": 3},
}


def seeded(name, *shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape))


MAPS = seeded("maps", 8, 6, 4, 4)


def close(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).detach().flatten(), np.ravel(expected), rtol=2e-5, atol=2e-7)


class Model:
    """A method's head and loss in float64, with weights that follow from their names."""

    def __init__(self, name, labels=LABELS, **options):
        method, words = METHODS.get(name), seeded("words", labels.shape[1], 3).numpy()
        options = method.resolve_options("", {**SIZES[name], **options})
        setup = Setup(labels, num_features=6, prepared={"vectors": words})
        self.head = build_head(method, options, setup).double()
        self.objective = Objective(method, options, setup).double()
        self.loss, self.labels, self.reports = self.objective.loss, labels, {}
        for key, value in self.head.state_dict(keep_vars=True).items():
            if value.requires_grad or key == "queries":
                value.data = seeded(key, *value.shape)

    def step(self, rows=slice(0, 4), epoch=0, maps=MAPS):
        self.head.zero_grad()
        self.objective.zero_grad()
        self.maps, labels = maps[rows].clone().requires_grad_(), torch.from_numpy(self.labels[rows])
        outputs = self.head(self.maps)
        self.outputs = outputs if isinstance(outputs, dict) else {"logits": outputs}
        given = {"outputs": self.outputs, "head": self.head, "report": self.reports.update}
        loss = self.objective(self.outputs["logits"], labels, epoch=epoch, indices=torch.arange(len(labels)), **given)
        loss.backward()
        return loss.item()

    def before_epoch(self, epoch, maps=MAPS):
        def scan():
            for rows in torch.arange(len(self.labels)).split(3):
                yield rows, torch.from_numpy(self.labels)[rows].float(), self.head(maps[rows])

        self.head.eval()
        self.objective.call_hook("before_epoch", epoch, scan)
        self.head.train()

    def set_prototypes(self):
        prototypes = self.loss.prototypes
        prototypes.centres.copy_(seeded("prototypes", *prototypes.centres.shape))
        prototypes.counts.fill_(prototypes.centres.shape[1])

    def assert_step(self, expected, rows=slice(0, 4)):
        close(self.step(rows, expected.get("epoch", 0)), expected["loss"])
        leaves = {**dict(self.head.named_parameters()), "maps": self.maps}
        assert leaves.keys() == expected["gradients"].keys()
        along = [(leaf.grad * seeded(f"direction {key}", *leaf.shape)).sum().item() for key, leaf in leaves.items()]
        close(along, [expected["gradients"][key] for key in leaves])
        if "own_gradients" in expected:
            close(next(self.objective.parameters()).grad, expected["own_gradients"])

    def assert_steps(self, name):
        assert [step["epoch"] for step in GOLDEN[name]["steps"]] == [0, 0, 5, 5]
        for expected, rows in zip(GOLDEN[name]["steps"], [slice(0, 4), slice(4, 8)] * 2, strict=True):
            self.assert_step(expected, rows)


@pytest.mark.parametrize("case", ["ml-decoder/100", "ml-decoder/2", "ml-gcn", "ssgrl"])
def test_a_head_gives_its_authors_logits_loss_and_gradients(case):
    name, _, groups = case.partition("/")
    model = Model(name, **({"groups": groups} if groups else {}))
    model.assert_step(GOLDEN[case])
    close(model.outputs["logits"], GOLDEN[case]["logits"])


def test_sst_follows_its_authors_training_loop():
    Model("sst", threshold=0.6).assert_steps("sst")


def test_hst_follows_its_authors_training_loop():
    model = Model("hst", initial_threshold=0.375)
    model.set_prototypes()
    model.assert_steps("hst")


@pytest.mark.parametrize("name", ["sarb", "dsrb"])
def test_blending_follows_its_authors_training_loop(name, monkeypatch):
    model = Model(name)
    model.set_prototypes()
    model.loss.own_shares.data = torch.tensor([0.3, 0.6], dtype=torch.float64)
    monkeypatch.setattr(torch, "rand", lambda *_, **__: torch.tensor(0.75))
    monkeypatch.setattr(torch, "randint_like", lambda like, *_: torch.ones_like(like))
    model.assert_steps(name)


def test_dsrb_has_its_authors_prototypes_without_their_row_of_zeros():
    model = Model("dsrb")
    model.before_epoch(5)
    quadrants = model.head.eval()(MAPS)["quadrants"].numpy()
    counts = np.stack([((quadrants == quadrant) & (LABELS == 1)).sum(axis=0) for quadrant in range(4)], axis=1)
    assert (counts == 0).any() and (counts > 1).any()
    shrinkage = np.where(counts > 0, counts / (counts + 1), 1)[:, :, None]
    close(model.loss.prototypes.centres.numpy() * shrinkage, GOLDEN["dsrb"]["prototypes"])


def test_dsrb_draws_each_quadrant_but_the_images_own():
    quadrants = torch.arange(4.0).expand(200, 4)
    drawn = Model("dsrb").loss.draw_slots({"quadrants": quadrants})
    assert [set(column.tolist()) for column in drawn.T] == [{0, 1, 2, 3} - {quadrant} for quadrant in range(4)]


def test_sarb_draws_only_prototypes_that_exist():
    loss = Model("sarb", prototypes=3).loss
    loss.prototypes.counts.copy_(torch.tensor([3, 2, 1, 0, 3]))
    drawn = torch.stack([loss.draw_slots({}) for _ in range(200)])
    assert [set(column.tolist()) for column in drawn.T] == [{0, 1, 2}, {0, 1}, {0}, {0}, {0, 1, 2}]


@pytest.mark.parametrize("form", [np.asarray, as_sparse])
def test_graphs_count_known_positives_and_leave_a_class_without_one_alone(form):
    labels = form(np.array([[1, 1, 0]] * 200 + [[1, 0, -1], [1, -1, 0]] * 300, np.int8))  # more than int8 can count
    close(conditional_frequencies(labels), [[1, 0.25, 0], [1, 1, 0], [0, 0, 0]])
    # Only class 1 implies class 0, so the row sums are 1, 1.25 and 1.
    close(adjacency(labels, 0.4, 0.25), [[1, 0.25 / math.sqrt(1.25), 0], [0, 0.8, 0], [0, 0, 1]])
    assert not adjacency(labels, 0.0, 0.25)[:2, 2].any()


def test_contrast_keeps_two_random_pairs_and_the_hardest_for_each_positive_pair():
    degrees = [0, 60, 150, 200]
    features = torch.tensor([[[math.cos(math.radians(a)), math.sin(math.radians(a))]] for a in degrees])
    labels = torch.tensor([[1.0], [1], [-1], [-1]])
    mixed = [1 + math.cos(math.radians(angle)) for angle in (90, 140, 150, 200)]
    always = 0.5 + mixed[0] + 2 * (1 + math.cos(math.radians(50)))  # the one negative pair is drawn, and is hardest
    possible = {round((always + mixed[i] + mixed[j]) / 6, 4) for j in range(4) for i in range(j)}
    torch.manual_seed(0)
    assert {round(contrast(features, labels).item(), 4) for _ in range(80)} == possible
    close(contrast(features[1:], labels[1:]), (mixed[0] + mixed[1] + 1 + math.cos(math.radians(50))) / 3)
    assert contrast(features, 0 * labels) == 0 and contrast(features[:1], labels[:1]) == 0


def test_the_ring_of_recent_positives_is_a_queue():
    generator = torch.Generator().manual_seed(0)
    ring, queues = RecentPositives(3, 4, 2), [torch.zeros(4, 2)] * 3
    for size in (1, 3, 9, 2, 12, 1, 5):
        directions = torch.randn(size, 3, 2, generator=generator)
        positive = torch.rand(size, 3, generator=generator) < torch.tensor([0.1, 0.5, 0.9])
        ring.push(directions, positive)
        queues = [torch.cat([directions[positive[:, c], c], queue])[:4] for c, queue in enumerate(queues)]
        expected = torch.stack([(directions[:, c] @ queue.T).mean(dim=1) for c, queue in enumerate(queues)], dim=1)
        torch.testing.assert_close(ring.similarity(directions), expected)


def test_prototypes_are_cluster_centres_or_the_few_positives_that_there_are():
    points = torch.tensor([[10.0, 1], [10, -1], [0, 9], [0, 11], [0, 10], [-50, -50]])
    labels = torch.tensor([[1, 1, 0, 1], [1, 0, -1, 1], [1, -1, 0, 1], [1, 0, 0, 1], [1, 0, 0, 1], [0, 0, 0, 1]])
    features = torch.stack([points, points, points, torch.ones(6, 2)], dim=1)
    prototypes = Prototypes(4, 2, 2)
    torch.manual_seed(0)
    prototypes.fit(lambda: [(None, labels[rows], {"features": features[rows]}) for rows in (slice(4), slice(4, 6))])
    assert prototypes.counts.tolist() == [2, 1, 0, 1]
    assert sorted(prototypes.centres[0].tolist()) == [[0, 10], [10, 0]]
    close(prototypes.similarity(torch.tensor([3.0, 0]).expand(1, 4, 2)), [0.5, 10 / math.sqrt(101), 0, math.sqrt(0.5)])


@pytest.mark.parametrize("name", ["hst", "sarb", "dsrb"])
def test_prototypes_are_made_at_epochs_5_10_and_15(name):
    objective, epochs = Model(name).objective, []
    for epoch in range(20):
        objective.call_hook("before_epoch", epoch, lambda epoch=epoch: epochs.append(epoch) or [])
    assert epochs == [5, 10, 15]


@pytest.mark.parametrize(("epoch", "threshold"), [(5, 0.95), (7, 0.9), (13, 0.75), (19, 0.75)])
def test_the_threshold_of_sst_falls_to_its_floor(epoch, threshold):
    labels = torch.tensor([[1.0, 0, 0, -1]])
    together = torch.tensor([[threshold + 0.001, threshold - 0.001, 0.999, 0.5, 0.5, 0.5]])
    model = Model("sst", labels.to(torch.int8).numpy())
    outputs = {"features": torch.ones(1, 4, 4), "pairs": together.logit()}
    model.loss(torch.zeros(1, 4), labels, epoch=epoch, outputs=outputs, report=model.reports.update)
    assert model.reports["flipped"].tolist() == [[0, 1, 0, 0]] and model.reports["ignored"].tolist() == [[0, 0, 1, 0]]


@pytest.mark.parametrize("clamp_margins", [False, True])
def test_hst_on_a_worked_example(clamp_margins):
    """Cosines with the prototypes are 0.6 for a positive and 0.8 for a negative. The third class has none."""
    labels = torch.tensor([[1.0, -1, -1]])
    loss = Model("hst", labels.to(torch.int8).numpy(), width=2, prototypes=1).loss.float()
    loss.prototypes.centres[:2, 0, 0], loss.prototypes.counts[:2] = 2, 1
    outputs = {"features": torch.tensor([[[3.0, 4], [4, 3], [1, 0]]]), "pairs": torch.zeros(1, 3)}
    given = {"epoch": 5, "outputs": outputs, "report": dict, "pair_weight": 0, "clamp_margins": clamp_margins}
    value = loss(torch.zeros(1, 3), labels, **given)

    def softplus(*values):
        return np.mean([math.log1p(math.exp(value)) for value in values])

    # The intra scores are 1, 0.5 and 0.5, and both thresholds are 1.
    margins = 0.2 * math.log(2) + 5e-4 if clamp_margins else 0.1 * (softplus(0, -0.5, -0.5) + softplus(0.4, -0.2))
    close(value, 3 * math.log(2) + margins + 0.05 * (0.4 + 1.8 + 1) / 3)


@pytest.mark.parametrize("name", ["sarb", "dsrb"])
@pytest.mark.parametrize("labels", [np.where(LABELS == 1, 1, -1), np.where(np.arange(5) < 2, 0, LABELS | 1)])
def test_nothing_is_blended_without_an_unknown_label_that_has_positives(name, labels):
    model = Model(name, labels.astype(np.int8), contrast_weight=0)
    model.before_epoch(5)
    close(model.step(epoch=5), 3 * model.step(epoch=4))


def test_the_shares_of_a_blend_stay_between_0_and_1():
    model = Model("sarb")
    model.set_prototypes()
    model.loss.own_shares.data = torch.tensor([1.2, -0.1], dtype=torch.float64)
    assert math.isfinite(model.step(epoch=5)) and model.loss.own_shares.tolist() == [1, 0]


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize(("images", "classes", "height", "width"), [(1, 5, 1, 1), (3, 1, 1, 3), (2, 2, 5, 2)])
def test_any_batch_and_map_size_trains_every_parameter(name, images, classes, height, width):
    model, maps = Model(name, LABELS[:, :classes].copy()), seeded("maps", 8, 6, height, width)
    model.before_epoch(5, maps)
    assert math.isfinite(model.step(slice(images), 5, maps))
    assert model.outputs["logits"].shape == (images, classes)
    assert all(parameter.grad.isfinite().all() for parameter in model.head.parameters())


def test_ssgrl_sees_the_last_row_and_column_of_an_odd_map():
    model = Model("ssgrl")
    model.step(maps=seeded("maps", 8, 6, 3, 3))
    assert model.maps.grad.ne(0).all()


@pytest.mark.parametrize("name", SIZES)
def test_logits_are_float32_under_autocast(name):
    head = Model(name).head.float()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = head(MAPS.bfloat16())
    logits = outputs["logits"] if isinstance(outputs, dict) else outputs
    assert logits.dtype == torch.float32 and logits.ne(logits.bfloat16()).any()


def built(name, classes, features=2048, prepared=None):
    method = METHODS.get(name)
    setup = Setup(as_sparse(np.eye(3, classes, dtype=np.int8)), num_features=features, prepared=prepared or {})
    return build_head(method, method.resolve_options("", {}), setup)


def test_on_resnet_101_the_default_widths_are_the_authors():
    head = built("sst", 3)
    assert head.attention.position.weight.shape == (512, 1024) and head.attention.word.weight.shape == (512, 300)
    assert head.pairs.embed.weight.shape == (512, 1024) and head.pairs.mix.weight.shape == (1024, 1024)


@pytest.mark.parametrize("name", ["ml-gcn", "ssgrl"])
def test_embeddings_are_learned_unless_given(name):
    assert "classes.vectors" in dict(built(name, 3, 8).named_parameters())
    assert "classes.vectors" in dict(built(name, 3, 8, {"vectors": np.eye(3, dtype=np.float32)}).named_buffers())


@pytest.mark.parametrize(
    ("name", "classes", "reason"),
    [("sst", 1000, "499,500 pairs"), ("hst", 1000, "pairs"), ("ml-gcn", 20_000, "edges"), ("sarb", 9605, "GB")],
)
def test_what_cannot_fit_in_memory_is_declined(name, classes, reason):
    with pytest.raises(plbench.Decline, match=reason):
        built(name, classes)


@pytest.mark.parametrize(("arguments", "starts_at_zero"), [({}, False), (PROBE, True)])
def test_ml_gcn_starts_at_zero_only_on_frozen_features(arguments, starts_at_zero):
    (cell,) = plan(["ml-gcn"], {**TINY, "image_size": 32}, **arguments)
    head = build_head(cell.method, cell.options, cell.setup())
    assert bool(head(torch.ones(1, *cell.backbone.map_shape)).any()) != starts_at_zero
