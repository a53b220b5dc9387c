"""Every reference case: its loss, its gradients, and what it chose. A case with no method fails."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import plbench
from plbench.base.names import normalise
from plbench.method.objective import Objective, Setup
from plbench.method.registry import METHODS
from plbench.methods.dualcoop import region_logits
from plbench.methods.ml_gcn import adjacency

GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "losses.json").read_text())
CASES = GOLDEN["cases"]
DIFFERENTIABLE = ("logits", "maps", "maps_strong", "region_features", "text_positive", "text_negative")


def build(case, labels, dtype, **changes):
    params = {**case["params"], **changes}
    method = METHODS.get("+".join(filter(None, [case["method"], params.pop("loss", None)])))
    prior = params.pop("prior", None)
    prior = None if prior is None else torch.tensor(prior, dtype=dtype)
    return Objective(method, method.resolve_options("", params), Setup(np.array(labels, np.int8), prior)).to(dtype)


def logits_of(objective, leaves, params):
    if "region_features" in leaves:
        scales = {name: params[name] for name in ("region_scale", "output_scale")}
        return region_logits(
            *(leaves[name] for name in ("region_features", "text_positive", "text_negative")), **scales
        )
    return objective.pool(leaves["maps"]) if objective.pool else leaves["logits"]


def run_step(objective, step, dtype, params):
    """All that a case may expect of one step, by name."""
    leaves = {
        name: torch.tensor(step[name], dtype=dtype, requires_grad=True) for name in DIFFERENTIABLE if name in step
    }
    labels, epoch = torch.tensor(step["labels"]), step["epoch"] or 0
    if "adjacency" in step["expected"]:
        return {"adjacency": adjacency(np.array(step["labels"], np.int8), **params)}
    computed = {"logits": logits_of(objective, leaves, params)}
    if objective.method.needs_strong_view:
        computed["logits_strong"] = objective.pool(leaves["maps_strong"])
    if "estimator_logits" in step:
        leaves["estimator_logits"] = objective.loss.estimates
        objective.loss.estimates.data = torch.tensor(step["estimator_logits"], dtype=dtype)
    if hasattr(objective.loss, "thresholds"):
        computed["thresholds"] = objective.loss.thresholds(epoch)
    reports = dict.fromkeys(("ignored", "flipped"), torch.zeros(labels.shape, dtype=dtype))
    computed["loss"] = objective(
        computed["logits"],
        labels,
        epoch=epoch,
        indices=torch.tensor(step.get("indices", range(len(labels)))),
        logits_strong=computed.get("logits_strong"),
        report=reports.update,
    )
    computed["loss"].backward()
    ignored, flipped = reports["ignored"], reports["flipped"]
    return {
        **computed,
        **{f"grad_{name}": leaf.grad for name, leaf in leaves.items()},
        "ignored": ignored,
        "selected": ignored + flipped,
        "k": (ignored + flipped).sum(),
        "pseudo_labels": (labels == 0) * (1 - ignored) * (2 * flipped - 1),
    }


def banks_oldest_first(apl):
    length = apl.banks.shape[1]
    return [
        bank[[push % length for push in range(max(0, n - length), n)]]
        for bank, n in zip(apl.banks, apl.pushes, strict=True)
    ]


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_reference_values(case, precision):
    dtype, tolerance = getattr(torch, precision), GOLDEN["conventions"]["tolerance"][precision]
    if case["method"] == "dualcoop" and precision == "float32":  # 100 times a difference of cosines
        tolerance = {**tolerance, "atol": 1e-4}

    def compare(computed, expected, name):
        np.testing.assert_allclose(computed.detach().numpy(), expected, err_msg=name, **tolerance)

    steps = case.get("steps") or [
        {**GOLDEN["inputs"][case["input"]], "epoch": case["epoch"], "expected": case["expected"]}
    ]
    all_labels = case.get("dataset_labels", steps[0]["labels"])
    objective = build(case, all_labels, dtype)
    for step in steps:
        computed = run_step(objective, step, dtype, case["params"])
        if "loss_supervised" in step["expected"]:
            without, whole = (
                run_step(build(case, all_labels, dtype, lambda_u=u), step, dtype, {})["loss"] for u in (0, 1)
            )
            computed |= {"loss_supervised": without, "loss_unsupervised": whole - without}
        if "labels_after" in step["expected"]:
            computed["labels_after"] = torch.tensor(all_labels) + objective.loss.corrected
        for name, expected in step["expected"].items():
            if name == "bank_after":
                for bank, expected_bank in zip(banks_oldest_first(objective.loss), expected, strict=True):
                    compare(bank, expected_bank, name)
            else:
                compare(computed[name], expected, name)


@pytest.mark.parametrize("case", [case for case in CASES if case["reduction"]], ids=lambda case: case["id"])
def test_declared_reduction(case):
    is_sum = "/" not in case["reduction"] and "divided" not in case["reduction"]
    assert METHODS.get(case["method"]).reduction == ("sum" if is_sum else "mean")


def test_a_case_with_no_method_fails():
    with pytest.raises(plbench.InputError, match="Unknown method"):
        test_reference_values({**CASES[0], "method": "not_built"}, "float64")


def test_the_main_methods_are_covered():
    main = {"ai", "an", "asl", "splc", "ll-r", "ll-ct", "ll-cp", "pasl", "selective", "hpl", "apl", "sr-st"}
    assert main <= {normalise(case["method"]) for case in CASES}
