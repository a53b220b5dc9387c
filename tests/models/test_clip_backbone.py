import huggingface_hub
import open_clip
import pytest
import torch
from safetensors.torch import save_file

import plbench
from plbench.models.backbone import describe_backbone
from plbench.models.clip import TINY
from plbench.models.clip_catalogue import find_entry
from plbench.models.clip_text import TextEncoder
from plbench.recipes import build_recipe
from tests.helpers import checkpoints, tiny_grid


def described(name, weights=None, download=True, **changes):
    return describe_backbone(build_recipe("demo", changes={"backbone": name, **changes}), weights, download)


def saved_clip(path, name, seed=1):
    """open_clip's own model, with no weight left at a value that would hide a mistake."""
    torch.manual_seed(seed)
    model = open_clip.CLIP(**find_entry(name).config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    save_file(model.state_dict(), path)
    return model


def maps_of(backbone, images):
    parts = backbone.build(seed=0)
    with torch.no_grad():
        for part in filter(None, (parts.frozen, parts.trained)):
            images = part(images)
    return parts.layout.to_map(images)


@pytest.mark.parametrize("freeze", ["none", "stem", "stage1", "all"])
@pytest.mark.parametrize("name", TINY)
def test_the_mean_feature_ends_with_open_clips_own_embedding(tmp_path, name, freeze):
    model = saved_clip(tmp_path / "clip.safetensors", name)
    size = model.visual.image_size[0]
    images = torch.randn(3, 3, size, size)
    maps = maps_of(described(name, tmp_path / "clip.safetensors", image_size=size, freeze=freeze), images)
    torch.testing.assert_close(maps.mean((2, 3))[:, 32:], model.encode_image(images), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("count", [1, 5, 32, 67])
def test_prompts_that_share_a_prefix_get_open_clips_embeddings_and_their_own_gradients(tmp_path, count):
    model = saved_clip(tmp_path / "clip.safetensors", "clip-vit-tiny")
    prompts = [f"a photo of {'very ' * (number % 4)}{number} dogs." for number in range(count)]
    encoder = TextEncoder(model)
    words, ends = encoder.words(prompts)
    prefix = words[0, :4].clone().requires_grad_()
    shared = encoder.encode(words, ends, prefix)
    apart = encoder.encode(torch.cat([prefix.expand(count, -1, -1), words[:, 4:]], dim=1), ends)
    torch.testing.assert_close(shared, model.encode_text(open_clip.tokenize(prompts)), rtol=1e-4, atol=1e-5)
    gradients = [torch.autograd.grad(embeddings.sin().mean(), prefix) for embeddings in (shared, apart)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_with_mean_a_vits_regions_are_its_patch_tokens_in_their_places(tmp_path):
    model = saved_clip(tmp_path / "clip.safetensors", "clip-vit-tiny")
    model.visual.output_tokens, images = True, torch.randn(2, 3, 32, 32)
    maps = maps_of(described("clip-vit-tiny:mean", tmp_path / "clip.safetensors"), images)
    torch.testing.assert_close(maps[:, :32, 1, 2], model.visual(images)[1][:, 1 * 4 + 2] @ model.visual.proj)


def test_by_default_a_vits_region_is_what_attending_to_it_alone_would_add(tmp_path):
    visual, images, seen = (
        saved_clip(tmp_path / "clip.safetensors", "clip-vit-tiny").visual,
        torch.randn(2, 3, 32, 32),
        [],
    )
    last = visual.transformer.resblocks[-1]
    last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    visual(images)
    alone = last.attention(last.ln_1(seen[0][:, 1 + 1 * 4 + 2, None]))[:, 0]
    maps = maps_of(described("clip-vit-tiny", tmp_path / "clip.safetensors"), images)
    torch.testing.assert_close(maps[:, :32, 1, 2], visual.ln_post(alone) @ visual.proj)


@pytest.mark.parametrize(
    ("name", "size", "side"), [("clip-rn-tiny", 32, 1), ("clip-rn-tiny", 95, 3), ("clip-vit-tiny", 50, 6)]
)
def test_any_image_size_loads_and_a_saved_model_rebuilds_itself(tmp_path, name, size, side):
    saved_clip(tmp_path / "clip.safetensors", name)
    backbone = described(name, tmp_path / "clip.safetensors", image_size=size)
    assert backbone.map_shape == [64, side, side]
    save_file(backbone.model(0).state_dict(), tmp_path / "again.safetensors")
    again, images = described(name, tmp_path / "again.safetensors", image_size=size), torch.randn(1, 3, size, size)
    assert torch.equal(maps_of(again, images), maps_of(backbone, images))


@pytest.mark.parametrize(("name", "size"), [("clip-rn-tiny", 16), ("clip-rn-tiny", 30)])
def test_an_image_smaller_than_one_region_is_refused(tmp_path, name, size):
    saved_clip(tmp_path / "clip.safetensors", name)
    for weights in (None, tmp_path / "clip.safetensors"):
        with pytest.raises(plbench.InputError, match="image_size"):
            described(name, weights, image_size=size)


def test_a_name_brings_the_activation_and_normalisation_of_its_weights():
    openai, laion = find_entry("clip-vit-l-14.openai"), find_entry("hf-hub:laion/clip-vit-l-14-laion2b-s32b-b82k")
    assert (openai.config["quick_gelu"], openai.mean) == (True, (0.48145466, 0.4578275, 0.40821073))
    assert (laion.name, laion.config["quick_gelu"]) == ("clip-vit-l-14.laion2b_s32b_b82k", False)
    assert laion.mean == (0.5, 0.5, 0.5)
    assert find_entry("timm/resnet101_clip.openai").name == "clip-rn101.openai"
    for name, advice in [("clip-rn50", "Did you mean clip-rn50.openai"), ("openai/clip", "such as clip-rn50.openai")]:
        with pytest.raises(plbench.InputError, match=advice):
            described(name)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "architecture"), [("clip-rn50.openai", "RN50"), ("clip-vit-b-32.openai", "ViT-B-32")])
def test_a_full_size_clip_is_fetched_and_equals_open_clips(tmp_path, monkeypatch, empty_cache, name, architecture):
    """The hub is a stand-in that serves random weights, in half precision and with the extra keys of OpenAI's."""
    model = open_clip.create_model(f"{architecture}-quickgelu").eval().requires_grad_(False).half()
    save_file({**model.state_dict(), "input_resolution": torch.tensor(224)}, tmp_path / "served")
    asked = []
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *place: asked.append(place) or tmp_path / "served")
    backbone, images = described(name, image_size=224, freeze="all"), torch.randn(1, 3, 224, 224)
    assert asked == [
        (open_clip.get_pretrained_cfg(architecture, "openai")["hf_hub"][:-1], "open_clip_model.safetensors")
    ]
    embedding = maps_of(backbone, images).mean((2, 3)).chunk(2, dim=1)[1]
    torch.testing.assert_close(embedding, model.float().encode_image(images), rtol=1e-4, atol=1e-5)
    (tmp_path / "served").unlink()


@pytest.mark.slow
def test_without_its_weights_a_clip_stops_the_run(tmp_path, command, monkeypatch, empty_cache):
    def offline(*arguments):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    status, _, message = command("run", "--methods", "an", "--backbone", "clip-rn50.openai", "--out", tmp_path / "out")
    assert status == 2 and "timm/resnet50_clip.openai" in message and "--weights FILE" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_files_that_are_not_this_clips_weights_are_refused(tmp_path):
    state = saved_clip(tmp_path / "vit.safetensors", "clip-vit-tiny").state_dict()
    torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)), tmp_path / "RN50.pt")
    torch.save({key: value for key, value in state.items() if key.startswith("visual.")}, tmp_path / "image-only.pt")
    torch.save({"vision_model.post_layernorm.bias": torch.ones(1)}, tmp_path / "transformers.bin")
    for name, file, problem in [
        ("clip-rn-tiny", "RN50.pt", "TorchScript program"),
        ("clip-rn-tiny", "vit.safetensors", "do not fit clip-rn-tiny"),
        ("clip-vit-tiny", "image-only.pt", "the file lacks"),
        ("clip-vit-tiny", "transformers.bin", "laid out for transformers"),
    ]:
        with pytest.raises(plbench.InputError, match=problem):
            described(name, tmp_path / file)


@pytest.mark.parametrize("name", TINY)
def test_any_method_fine_tunes_the_image_encoder_and_keeps_no_text_encoder(tmp_path, name):
    results = tiny_grid(tmp_path, ["an", "sr-st"], backbone=name, overrides={"epochs": 1}, keep_checkpoints=True)
    assert list(results["status"]) == ["done", "done"]
    for checkpoint in checkpoints(tmp_path).values():
        assert any("projection" in key for key in checkpoint["weights"])
        assert not any("token_embedding" in key for key in checkpoint["weights"])
