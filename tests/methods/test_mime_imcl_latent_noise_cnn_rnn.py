"""MIME, IMCL, latent noise and CNN-RNN."""

import itertools

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array, eye_array

from plbench import Decline
from plbench.methods.imcl import Modality, class_graph, dictionary_rows, pursue
from tests.references import assert_close, build, drawn_from, leaf, reference

MIME, IMCL, LATENT_NOISE = reference("mime"), reference("imcl"), reference("latent_noise")


def loss_of(objective, head, features, labels, epoch=0, indices=None, **step):
    outputs = head(features)
    indices = torch.tensor(indices or range(len(labels)))
    return objective(
        outputs["logits"], torch.tensor(labels), epoch=epoch, indices=indices, outputs=outputs, head=head, **step
    )


def authors_mime(options):
    objective, head = build("mime", MIME["labels"], MIME["sizes"] | options, num_features=8)
    for name, weight in head.double().named_parameters():
        weight.data = drawn_from(name, weight.shape) / 2 + name.endswith("norm.weight")
    return objective, head


@pytest.mark.parametrize("case", MIME["cases"])
def test_mime_matches_its_authors(case, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda like: like.new_tensor(MIME["noise"]))
    (objective, head), maps = authors_mime(case["params"]), leaf(MIME["maps"])
    loss = loss_of(objective, head, maps, MIME["labels"])
    loss.backward()
    close = {"rtol": 1e-3, "atol": 2e-6}  # the authors add 1e-5 inside each logarithm
    assert_close(loss, case["loss"], rtol=1e-4)
    assert_close(maps.grad, case["grad_maps"], **close)
    for name, expected in case["grad_weights"].items():
        assert_close(head.get_parameter(name).grad, expected, **close)


def test_mime_logits_have_the_mean_and_spread_of_its_authors_samples():
    outputs = authors_mime({})[1](leaf(MIME["maps"]))
    assert_close(outputs["logits"], MIME["mean_logits"], atol=1e-6)
    assert_close(outputs["spread"], MIME["sampled_spread"], rtol=0.05)


def test_mime_keeps_confident_unknown_labels_as_positives_after_its_warm_up():
    labels, indices = [[0, 0, -1, 1]], torch.tensor([1])
    objective, head = build("mime", labels * 2, MIME["sizes"], num_features=8)

    def flipped(epoch, probabilities):
        objective.call_hook(
            "before_epoch", epoch, lambda: [(indices, None, {"logits": torch.tensor([probabilities]).logit()})]
        )
        reports = {}
        head.zero_grad()
        loss_of(objective, head, torch.ones(1, 8, 1, 1), labels, epoch, [1], report=reports.update).backward()
        assert (head.bias.grad < 0).tolist() == [*reports["flipped"][0, :3].bool().tolist(), True]
        return reports["flipped"][0].tolist()

    assert flipped(1, [0.99] * 4) == [0, 0, 0, 0]
    assert flipped(2, [0.96, 0.94, 0.99, 0.99]) == [1, 0, 0, 0]
    assert flipped(3, [0.01, 0.96, 0.99, 0.99]) == [1, 1, 0, 0]


def test_latent_noise_matches_its_authors():
    objective, head = build("latent-noise", LATENT_NOISE["labels"], num_features=5)
    for name, weight in head.double().named_parameters():
        weight.data = drawn_from(name, weight.shape)
    features = leaf(LATENT_NOISE["features"])
    loss = loss_of(objective, head, features, LATENT_NOISE["labels"], epoch=9)
    loss.backward()
    assert_close(loss, LATENT_NOISE["loss"])  # their Python layer rounds to float32
    assert_close(features.grad, LATENT_NOISE["grad_features"], atol=1e-6)
    for name, expected in LATENT_NOISE["grad_weights"].items():
        assert_close(head.get_parameter(name).grad, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("epoch", "label", "likelihood"),
    [
        (4, 1, 0.6),
        (4, 0, 0.4),
        (4, -1, 0.4),
        (5, 1, 0.6 * 0.7 + 0.4 * 0.1),
        (5, 0, 0.6 * 0.3 + 0.4 * 0.9),
        (5, -1, 0.4 * 0.9),
    ],
)
def test_latent_noise_by_hand_before_and_after_half_of_the_epochs(epoch, label, likelihood):
    objective, _ = build("latent-noise", [[label]], num_epochs=10)
    outputs = {"logits": leaf([[0.6]]).logit(), "reporting": leaf([[[0.1], [0.7]]]).logit()}
    assert_close(loss_of(objective, lambda _: outputs, None, [[label]], epoch), -np.log(likelihood))


def test_latent_noise_starts_from_the_smoothed_class_shares_and_its_authors_reporting_rates():
    _, head = build("latent-noise", [[1, 1, 0], [1, -1, 0]], num_features=2)
    assert_close(head(torch.zeros(1, 2))["logits"].sigmoid(), [[3 / 4, 2 / 4, 1 / 4]])
    agree, differ = np.exp([-6.58, -9.87]) / np.exp([-6.58, -9.87]).sum()
    assert_close(head(torch.zeros(1, 2))["reporting"].sigmoid(), [[[differ] * 3, [agree] * 3]])


def authors_imcl(params):
    objective, head = build("imcl", np.ones((12, 7)), {"related_classes": 2, **params}, num_features=6)
    imcl, classifier = objective.loss, torch.tensor(IMCL["classifier"])
    imcl.atom_features, imcl.atom_labels = (torch.tensor(IMCL[f"dictionary_{key}"]) for key in ("features", "labels"))
    imcl.sources, imcl.graph.data = torch.tensor(IMCL["sources"]), torch.tensor(IMCL["graph"])
    head.classifier.load_state_dict({"weight": classifier[:, :-1], "bias": classifier[:, -1]})
    return objective, head


@pytest.mark.parametrize("case", IMCL["cases"])
def test_imcl_matches_its_authors(case):
    objective, head = authors_imcl(
        case["params"] | dict(zip(("lambda_label", "lambda_feature"), case["term_weights"], strict=True))
    )
    objective.loss.ratios.fill_(1)
    features = leaf(IMCL["features"], torch.float32)
    loss = loss_of(objective, head, features, IMCL["labels"], epoch=9, indices=IMCL["indices"])
    loss.backward()
    close = {"rtol": 1e-3, "atol": 2e-5}  # for the ridge
    assert_close(loss, case["loss"], rtol=1e-5)
    assert_close(features.grad, case["grad_features"], **close)
    classifier = torch.column_stack([head.classifier.weight.grad, head.classifier.bias.grad])
    assert_close(classifier, case["grad_classifier"], **close)
    assert_close(objective.loss.graph.grad, case["grad_graph"], **close)


def test_imcl_warms_up_then_scales_its_terms_to_the_cross_entropy_once():
    (objective, head), features = authors_imcl({}), torch.tensor(IMCL["features"])
    cross_entropy = IMCL["cases"][0]["cross_entropy"]
    assert_close(loss_of(objective, head, features, IMCL["labels"], epoch=4), cross_entropy)
    assert_close(loss_of(objective, head, features, IMCL["labels"], epoch=5), (1 + 1 + 0.5) * cross_entropy)
    ratios = objective.loss.ratios.clone()
    loss_of(objective, head, 2 * features, IMCL["labels"], epoch=5)
    assert torch.equal(objective.loss.ratios, ratios)


def test_the_pursuit_recovers_a_sparse_code_and_then_stops():
    atoms = torch.eye(5)
    view = Modality(torch.tensor([[0, 2.0, 0, 3, -1]]), atoms, torch.tensor(1.0))
    chosen, (code,) = pursue([view], torch.ones(1, 5), size=3, threshold=1e-3)
    assert chosen[0, :2].tolist() == [3, 1]
    assert_close(code, [[3, 2, 0]], rtol=1e-4)  # an atom that points away is never taken


@pytest.mark.parametrize("form", [np.array, csr_array])
def test_imcl_builds_its_dictionary_and_graph_from_visible_positives(form):
    labels = form(np.array([[1, 1, 0, -1], [1, 1, -1, 0], [1, 0, 1, 0], [-1, 0, 0, 0], [1, 0, 0, 0]], np.int8))
    assert dictionary_rows(labels, 1).tolist() == [0, 1, 2]
    assert dictionary_rows(labels, 9).tolist() == [0, 1, 2, 4]
    sources, linked = class_graph(labels, 2)
    assert [row[mask == 1].tolist() for row, mask in zip(sources, linked, strict=True)] == [
        [0, 1, 2],
        [1, 0],
        [2, 0],
        [3],
    ]


def test_imcl_reads_only_its_dictionary_from_the_scan():
    objective, _ = build("imcl", [[0, -1], [1, 0], [0, 0], [0, 1]], {"warmup_share": 0}, num_features=1)
    objective.call_hook(
        "before_epoch", 0, lambda rows: [(row, None, {"features": 10.0 * row[:, None]}) for row in rows.split(1)]
    )
    assert objective.loss.atom_features.tolist() == [[10], [30]]


def many_sparse_labels(images, classes):
    return csr_array((np.ones(images, np.int8), np.arange(images) % classes, np.arange(images + 1)))


@pytest.mark.parametrize("name", ["imcl", "latent-noise", "cnn-rnn"])
def test_state_does_not_grow_with_the_images(name):
    def size(images):
        objective, head = build(name, many_sparse_labels(images, 200), num_features=4)
        return sum(value.numel() for part in (objective, head) for value in (*part.parameters(), *part.buffers()))

    assert size(2_000) == size(1_000_000)


@pytest.mark.parametrize(("name", "classes"), [("imcl", 20_000), ("mime", 50_000)])
def test_too_large_a_table_is_declined(name, classes):
    with pytest.raises(Decline, match=f"{classes:,} × {classes:,}"):
        build(name, eye_array(classes, dtype=np.int8, format="csr"))


def small_cnn_rnn(labels, seed=0, **options):
    torch.manual_seed(seed)
    objective, head = build("cnn-rnn", labels, {"embedding": 5, "hidden": 6, **options}, num_features=3)
    head.embeddings.data *= 4  # far from uniform
    return objective, head.double(), torch.randn(len(labels), 3, dtype=torch.float64)


def next_token(head, feature, path):
    """The paper's equations 2 to 5 for one image, on torch's own LSTM."""
    lstm = torch.nn.LSTM(5, 6).double()
    weights = head.from_label.weight, head.from_state.weight, head.from_label.bias, 0 * head.from_label.bias
    lstm.load_state_dict(dict(zip(lstm.state_dict(), weights, strict=True)))
    output = lstm(head.embeddings[[-1, *path]])[0][-1]
    return head.embeddings[:-1] @ (head.project_state.weight @ output + head.project_image(feature)).relu()


@pytest.mark.parametrize(
    ("max_labels", "paths"), [(20, [[2, 4], [2, 0, 1, 4], [4], [2, 0, 3, 4]]), (2, [[2, 4], [2, 0], [4], [2, 0]])]
)
@pytest.mark.parametrize("is_cpu", [True, False], ids=["skipping padding", "masking it, as on a GPU"])
def test_cnn_rnn_fits_the_positives_in_order_of_frequency_and_then_the_end(max_labels, paths, is_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    labels = [[0, -1, 1, 0], [1, 1, 1, -1], [-1, 0, 0, 0], [1, 0, 1, 1]]
    objective, head, features = small_cnn_rnn(labels, max_labels=max_labels)
    expected = sum(
        -next_token(head, feature, path[:step]).log_softmax(0)[token].item()
        for feature, path in zip(features, paths, strict=True)
        for step, token in enumerate(path)
    )
    assert_close(loss_of(objective, head, features, labels), expected / 4)


@pytest.mark.parametrize("seed", range(3))
def test_a_full_beam_gives_each_class_the_probability_of_all_paths_through_it(seed):
    _, head, features = small_cnn_rnn([[0, 0, 0]] * 2, seed, beam=6)
    expected = np.zeros((2, 3))
    for (row, feature), length in itertools.product(enumerate(features), (1, 2, 3)):
        for path in itertools.permutations(range(3), length):
            chance = 1.0
            for step, token in enumerate([*path, 3]):
                scores = next_token(head, feature, path[:step]).detach()
                scores[list(path[:step])] = -np.inf
                chance *= scores.softmax(0)[token].item()
            expected[row, list(path)] += chance
    assert_close(head.eval()(features)["logits"].sigmoid(), expected)


def test_a_narrow_beam_stays_near_the_full_one_and_scores_each_image_alone():
    (_, narrow, features), (_, full, _) = (small_cnn_rnn([[0] * 5] * 8, beam=beam) for beam in (5, 120))
    logits = narrow.eval()(features)["logits"]
    assert (logits.sigmoid() - full.eval()(features)["logits"].sigmoid()).abs().mean() < 0.05
    assert_close(narrow(features[3:4])["logits"], logits[3:4])
