"""A timm backbone's features are those that timm's classifier takes."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import plbench
from plbench.models.backbone import Backbone, describe_backbone
from plbench.models.network import Network
from plbench.recipes import build_recipe
from tests.helpers import plan, tiny_grid

SMALL = ["test_convnext", "mobilenetv3_small_050", "mobilenetv4_conv_small_035", "eva02_tiny_patch14_224"]
LARGER = ["beit_base_patch16_224", "vit_base_patch32_siglip_256", "volo_d1_224", "coat_tiny", "coat_lite_tiny"]


def with_weights(path, name):
    """No norm is left at its start, where dropping it might not show."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    save_file({key: value.clone() for key, value in model.state_dict().items()}, path)
    return model


def described(name, weights, size, freeze="all"):
    changes = {"backbone": name, "image_size": size, "freeze": freeze}
    return describe_backbone(build_recipe("demo", changes=changes), weights)


def maps_of(backbone, images):
    parts = backbone.build(seed=0)
    for part in filter(None, (parts.frozen, parts.trained)):
        images = part(images)
    return parts.layout.to_map(images)


@pytest.mark.parametrize(
    "name", [*SMALL, "pit_ti_distilled_224", *(pytest.param(name, marks=pytest.mark.slow) for name in LARGER)]
)
def test_the_mean_of_the_map_is_timms_pooled_feature(tmp_path, name):
    model = with_weights(tmp_path / "weights.safetensors", name)
    images = torch.randn(2, *model.pretrained_cfg["input_size"])
    maps = maps_of(described(name, tmp_path / "weights.safetensors", images.shape[-1]), images)
    torch.testing.assert_close(maps.mean(dim=(2, 3)), model(images), rtol=1e-4, atol=1e-4)
    assert maps.shape[2] == maps.shape[3] and (maps.shape[2] == 1) == (name in ("coat_tiny", "pit_ti_distilled_224"))


def test_a_position_holds_what_the_head_gives_for_it(tmp_path):
    model, images = with_weights(tmp_path / "weights.safetensors", "test_convnext"), torch.randn(1, 3, 64, 64)
    maps = maps_of(described("test_convnext", tmp_path / "weights.safetensors", 64), images)
    normed = model.head.norm(model.forward_features(images))
    torch.testing.assert_close(maps[..., 0, 1] - maps[..., 1, 0], normed[..., 0, 1] - normed[..., 1, 0])


@pytest.mark.parametrize("freeze", ["none", "stage2"])
def test_the_head_trains_with_the_last_stage_and_its_batch_norm_sees_whole_images(tmp_path, freeze):
    name, images = "mobilenetv4_conv_small_035", torch.randn(4, 3, 64, 64)
    model = with_weights(tmp_path / "weights.safetensors", name)
    parts = described(name, tmp_path / "weights.safetensors", 64, freeze).build(seed=0)
    parts.trained.train()(parts.frozen(images) if parts.frozen else images).square().sum().backward()
    assert all(parameter.grad is not None for parameter in parts.trained.parameters())
    (key,) = (key for key in parts.trained.state_dict() if key.endswith("norm_head.running_mean"))
    assert key.startswith(parts.last_stage)
    if freeze == "none":
        model.train()(images)
        torch.testing.assert_close(parts.trained.state_dict()[key], model.norm_head.running_mean)


@pytest.mark.parametrize("name", ["mobilenetv4_conv_small_035", "test_resnet"])
def test_frozen_statistics_stay_as_pretrained_while_the_layers_train(tmp_path, name):
    model, images = with_weights(tmp_path / "weights.safetensors", name), torch.randn(4, 3, 64, 64)
    parts = described(name, tmp_path / "weights.safetensors", 64, "stage2+statistics").build(seed=0)
    network = Network(parts, None, None, 0).eval().train()
    for _ in range(2):  # the head is switched off and on within a pass
        features = network.features(parts.frozen(images)).mean(dim=(2, 3))
        torch.testing.assert_close(features, model(images), rtol=1e-4, atol=1e-4)
    features.sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    assert all(map(torch.equal, network.stages.buffers(), parts.trained.buffers()))


def test_a_plain_vit_keeps_the_mean_of_its_patches_and_offers_its_class_token(tmp_path):
    model, images = with_weights(tmp_path / "weights.safetensors", "test_vit"), torch.randn(2, 3, 160, 160)
    plain, pooled = (described(name, tmp_path / "weights.safetensors", 160) for name in ("test_vit", "test_vit:pooled"))
    torch.testing.assert_close(maps_of(plain, images).mean(dim=(2, 3)), model.forward_features(images)[:, 1:].mean(1))
    torch.testing.assert_close(maps_of(pooled, images).mean(dim=(2, 3)), model(images))


def test_weights_without_the_head_are_refused_with_a_fix_that_works(tmp_path):
    state = timm.create_model("test_convnext").state_dict()
    save_file({key: value for key, value in state.items() if "head" not in key}, tmp_path / "weights.safetensors")
    with pytest.raises(plbench.InputError, match=r"lack head\.norm.*--backbone test_convnext:mean"):
        described("test_convnext", tmp_path / "weights.safetensors", 64)
    assert described("test_convnext:mean", tmp_path / "weights.safetensors", 64).name == "test_convnext"


def test_cells_on_the_mean_of_the_map_are_other_cells(monkeypatch):
    def cell():
        return plan(["an"], {"image_size": 64}, backbone="test_convnext", weights="none")[0]

    pooled = cell().id
    monkeypatch.setattr("plbench.models.backbone._DESCRIPTION_VERSION", "without heads")
    monkeypatch.setattr("plbench.models.backbone.needs_head", lambda *_: False)
    assert cell().id != pooled


def test_a_stored_name_with_no_suffix_means_the_mean_of_the_map(tmp_path):
    """As in the models that release 4323f4e exported."""
    model, images = with_weights(tmp_path / "weights.safetensors", "test_convnext"), torch.randn(2, 3, 64, 64)
    stored = vars(described("test_convnext", tmp_path / "weights.safetensors", 64)) | {"name": "test_convnext"}
    torch.testing.assert_close(maps_of(Backbone(**stored), images), model.forward_features(images))


@pytest.mark.parametrize(
    ("recipe", "values"), [("probe", {}), ("finetune", {"freeze": "stage2"}), ("finetune", {"freeze": "none"})]
)
@pytest.mark.slow
def test_an_exported_model_keeps_the_head(tmp_path, command, recipe, values):
    """Export itself refuses a model that does not score as its cell did."""
    values = {"image_size": 64, "epochs": 1, "precision": "float32", **values}
    tiny_grid(tmp_path, "sr", recipe=recipe, backbone="test_convnext", weights="none", overrides=values)
    assert command("export", tmp_path, "--out", tmp_path / "model")[0] == 0
    assert json.loads((tmp_path / "model/model.json").read_text())["architecture"]["backbone"] == "test_convnext:pooled"
    Image.fromarray(np.zeros((64, 64, 3), np.uint8)).save(tmp_path / "black.png")
    assert command("predict", tmp_path / "model", tmp_path / "black.png")[0] == 0
