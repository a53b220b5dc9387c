import dataclasses
import os
import pickle

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file

import plbench
from plbench.models.backbone import describe_backbone
from plbench.models.stages import cut
from plbench.models.weights import load_weights
from plbench.recipes import RECIPES, build_recipe
from plbench.results.reading import read_results
from plbench.training.optimizer import schedule_at
from tests.helpers import checkpoints, flags, tiny_grid


def recipe(backbone, **changes):
    return build_recipe("demo", changes={"backbone": backbone, **changes})


def saved_weights(path, name="test_resnet", seed=0):
    torch.manual_seed(seed)
    state = timm.create_model(name).state_dict()
    save_file(state, path) if path.suffix == ".safetensors" else torch.save({"state_dict": state}, path)
    return state


@pytest.mark.parametrize(
    ("name", "freeze", "first_trained"),
    [
        ("test_resnet", "stage3", "layer4"),
        ("test_convnext", "stem", "stages.0"),
        ("test_efficientnet", "stage2", "blocks.2"),
        ("test_vit", "stage4", "blocks.4"),
        ("swin_tiny_patch4_window7_224", "stage3", "layers.3"),
        ("tresnet_m", "stage1", "body.layer2"),
    ],
)
def test_a_cut_backbone_gives_timms_own_pooled_features(name, freeze, first_trained):
    size = {"img_size": 64, "global_pool": "avg"} if "vit" in name or "swin" in name else {}
    model = timm.create_model(name, num_classes=0, **size).eval()
    images = torch.rand(2, 3, 64, 64)
    parts = cut(model, freeze, 64)
    with torch.no_grad():
        features = model.forward_features(images)
        expected = model.pool(features) if "vit" in name else features.mean((1, 2) if "swin" in name else (2, 3))
        torch.testing.assert_close(parts.layout.to_map(parts.trained(parts.frozen(images))).mean((2, 3)), expected)
    assert next(key for key, value in model.named_parameters() if value.requires_grad).startswith(first_trained)


@pytest.mark.parametrize("backbone", ["test_vit", "swin_tiny_patch4_window7_224"])
def test_transformers_train_with_class_maps(tmp_path, backbone):
    overrides = {"image_size": 64, "epochs": 1, "freeze": "stage3", "shapes.train_images": 6, "shapes.test_images": 4}
    results = tiny_grid(tmp_path, ["sr-st", "an"], backbone=backbone, weights="none", overrides=overrides)
    assert list(results["status"]) == ["done", "done"]


def test_pretrained_weights_survive_the_runner(tmp_path):
    state = saved_weights(tmp_path / "weights.safetensors")
    arguments = {"backbone": "test_resnet", "weights": tmp_path / "weights.safetensors", "keep_checkpoints": True}
    tiny_grid(tmp_path, "an", overrides={"backbone_lr_scale": 0}, **arguments)
    (trained,) = (checkpoint["weights"] for checkpoint in checkpoints(tmp_path).values())
    names = [name for name in state if name.endswith("weight") and not name.startswith("fc.")]
    assert names and all(torch.equal(trained[f"stages.model.{name}"], state[name]) for name in names)


def test_other_weights_are_another_table_but_another_file_format_is_not(tmp_path, command):
    for file, seed, method in (("a.safetensors", 0, "an"), ("a.pt", 0, "ai"), ("b.pt", 1, "apl")):
        saved_weights(tmp_path / file, seed=seed)
        tiny_grid(tmp_path, method, backbone="test_resnet", weights=tmp_path / file, overrides={"epochs": 1})
    _, first, second = command("leaderboard", tmp_path)[1].split("###")
    assert "| AN " in first and "| AI " in first and "| APL " not in first and "| APL " in second


def test_weights_that_cannot_be_downloaded_stop_the_run(tmp_path, command, monkeypatch, empty_cache):
    def offline(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    arguments = ["run", "--methods", "an", "--backbone", "test_resnet", "--out", tmp_path / "out"]
    status, _, message = command(*arguments)
    assert status == 2 and "could not be downloaded" in message and "--weights FILE" in message
    assert command(*arguments, "--dry-run")[0] == 0 and not (tmp_path / "out").exists()


def test_weights_that_do_not_fit_are_refused(tmp_path):
    state = saved_weights(tmp_path / "weights.pt")
    torch.save({name: value for name, value in state.items() if "layer4" not in name}, tmp_path / "short.pt")
    torch.save({**state, "layer4.1.conv1.weight": torch.zeros(1)}, tmp_path / "deeper.pt")
    for backbone, file, problem in [
        ("test_resnet", "short.pt", "lacks layer4"),
        ("test_resnet", "deeper.pt", "no place for layer4.1"),
        ("test_vit", "weights.pt", "do not fit test_vit"),
    ]:
        with pytest.raises(plbench.InputError, match=problem):
            describe_backbone(recipe(backbone), tmp_path / file)


def test_a_pickle_in_a_weights_file_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "weights.pt").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(plbench.InputError, match="never loaded"):
        describe_backbone(recipe("test_resnet"), tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()


def test_the_recipes_hold_the_papers_values():
    assert [build_recipe("bdl-paper", family).lr for family in ("voc", "coco")] == [2e-5 * 128 / 64, 6e-5 * 128 / 64]
    assert build_recipe("bdl-paper", "coco", {"batch_size": 64}).lr == 6e-5
    assert [build_recipe("SR_ST_paper", family).epochs for family in ("voc", "coco")] == [25, 20]
    factors = [schedule_at(RECIPES["sr-st-paper"], step, 10)[0] for step in (0, 149, 150, 199, 200)]
    assert factors == pytest.approx([1, 1, 0.1, 0.1, 0.01])


@pytest.mark.parametrize("steps", [10, 33, 200])
def test_one_cycle_is_torchs(steps):
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=steps, pct_start=0.2)
    for step in range(steps):
        group = optimizer.param_groups[0]
        scheduled = schedule_at(dataclasses.replace(RECIPES["demo"], epochs=1), step, steps)
        assert scheduled == pytest.approx((group["lr"], group["betas"][0]))
        optimizer.step()
        scheduler.step()


def test_the_sr_st_recipe_freezes_and_scales_each_stage_as_its_authors_do(tmp_path):
    arguments = {"recipe": "sr-st-paper", "backbone": "test_resnet", "weights": "none", "keep_checkpoints": True}
    tiny_grid(tmp_path, "sr-st", overrides={"image_size": 64, "epochs": 1}, **arguments)
    (state,) = checkpoints(tmp_path).values()
    model = timm.create_model("test_resnet")
    sizes = [len(list(stage.parameters())) for stage in (model.layer2, model.layer3, model.layer4)]
    groups = [
        (group["lr"], len(group["params"]), group["weight_decay"]) for group in state["optimizer"]["param_groups"]
    ]
    assert groups == [
        (0.001, sizes[0] + sizes[1], 1e-4),
        (0.005, sizes[2], 1e-4),
        (0.01, 1, 1e-4),
    ]  # a head with no bias


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method", "backbone"),
    [("bdl-paper", "apl", "tresnet_l.miil_in1k"), ("sr-st-paper", "sr-st", "resnet101.tv_in1k")],
)
def test_the_paper_recipes_take_a_few_steps_with_their_own_architectures(tmp_path, command, name, method, backbone):
    small = {"shapes.train_images": 6, "shapes.test_images": 2, "batch_size": 2, "epochs": 1}
    arguments = ["--methods", method, "--settings", "bdl", "--recipe", name, "--weights", "none", "--out", tmp_path]
    assert command("run", *arguments, *flags(small))[0] == 0
    (record,) = read_results([tmp_path])
    assert (record.backbone.name, record.recipe.values["image_size"], record.cost.steps) == (
        backbone,
        448,
        3,
    )


def test_dinov2_loads_from_the_layout_that_its_authors_publish(tmp_path):
    """The keys are those of transformers' Dinov2Model, which keeps query, key and value apart."""
    model = timm.create_model("vit_small_patch14_dinov2", img_size=28)
    for_timm = {name: torch.randn_like(value) for name, value in model.state_dict().items()}
    renamed = {"embeddings.cls_token": for_timm["cls_token"], "embeddings.position_embeddings": for_timm["pos_embed"]}
    renamed["embeddings.mask_token"] = torch.zeros(1, 384)
    for kind in ("weight", "bias"):
        renamed[f"embeddings.patch_embeddings.projection.{kind}"] = for_timm[f"patch_embed.proj.{kind}"]
        renamed[f"layernorm.{kind}"] = for_timm[f"norm.{kind}"]
        for block in range(12):
            source, target = f"blocks.{block}", f"encoder.layer.{block}"
            for name, part in zip(
                ("query", "key", "value"), for_timm[f"{source}.attn.qkv.{kind}"].chunk(3), strict=True
            ):
                renamed[f"{target}.attention.attention.{name}.{kind}"] = part.clone()
            renamed[f"{target}.attention.output.dense.{kind}"] = for_timm[f"{source}.attn.proj.{kind}"]
            renamed |= {
                f"{target}.{name}.{kind}": for_timm[f"{source}.{name}.{kind}"]
                for name in ("norm1", "norm2", "mlp.fc1", "mlp.fc2")
            }
            renamed |= {
                f"{target}.layer_scale{number}.lambda1": for_timm[f"{source}.ls{number}.gamma"] for number in (1, 2)
            }
    save_file(renamed, tmp_path / "model.safetensors")
    load_weights(model, tmp_path / "model.safetensors", "dinov2-small")
    torch.testing.assert_close(model.state_dict(), for_timm, rtol=0, atol=0)


def test_the_hash_of_weights_does_not_depend_on_how_their_positions_were_resized(tmp_path):
    """That rounds differently on different processors."""
    state = timm.create_model("test_vit").state_dict()

    def hashed(size):
        save_file(state, tmp_path / "model.safetensors")
        model = timm.create_model("test_vit", img_size=size, num_classes=0)
        return load_weights(model, tmp_path / "model.safetensors", "test_vit")

    original = hashed(160)
    assert hashed(64) == hashed(96) == original
    state["pos_embed"] += 1
    assert hashed(64) != original
