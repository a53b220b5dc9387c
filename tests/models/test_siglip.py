"""SigLIP, shrunk and with random weights. tests/methods/test_clip_real.py has the real one."""

import importlib.util
import json
import string

import huggingface_hub
import open_clip
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import plbench
from plbench.methods.clip_zero_shot import ZeroShotHead
from plbench.models import clip_catalogue, clip_text
from plbench.results.reading import read_results
from tests.clips import drawn_weights
from tests.deploy.test_exporting import assert_scores_as_recorded
from tests.helpers import tiny_grid
from tests.models.test_clip_backbone import described, maps_of

NAME, LENGTH = "clip-tiny-siglip", 40
LETTERS = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]


def letter_tokeniser():
    """SigLIP's kind of file, with one token for each letter."""
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text, end],
            "pair": [text, end, {"Sequence": {"id": "B", "type_id": 0}}, end],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}},
        },
        "model": {"type": "Unigram", "unk_id": 2, "vocab": [[letter, -1.0] for letter in LETTERS]},
    }


def tokens_of(*texts):
    rows = [[LETTERS.index(letter) for letter in f" {text}".replace(" ", "▁")] for text in texts]
    return torch.tensor([row + [1] * (LENGTH - len(row)) for row in rows])


def cut_off_the_hub(monkeypatch):
    def offline(*arguments):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)


@pytest.fixture
def model(tmp_path, monkeypatch, empty_cache):
    """open_clip's own model. Its weights are in `tmp_path / "weights"`."""
    real = clip_catalogue.find_entry("timm/vit-b-16-siglip")
    vision = {"image_size": 32, "timm_model_kwargs": {"img_size": 32, "embed_dim": 24, "depth": 2, "num_heads": 2}}
    text = {"context_length": LENGTH, "vocab_size": len(LETTERS), "width": 16, "heads": 2, "layers": 2}
    config = {**real.config, "embed_dim": 24}
    config |= {"vision_cfg": config["vision_cfg"] | vision, "text_cfg": config["text_cfg"] | text}
    monkeypatch.setitem(clip_catalogue._entries(), NAME, real._replace(name=NAME, config=config, repository=None))
    (tmp_path / "tokenizer.json").write_text(json.dumps(letter_tokeniser()))
    cut_off_the_hub(monkeypatch)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, file: str(tmp_path / file))
    model = open_clip.CustomTextCLIP(**config).eval().requires_grad_(False)
    model.load_state_dict(drawn_weights(model))
    save_file(model.state_dict(), tmp_path / "weights")
    return model


def test_its_repository_names_it_and_brings_its_normalisation():
    entry = clip_catalogue.find_entry("hf-hub:timm/vit-b-16-siglip")
    assert (entry.name, entry.mean, entry.std) == ("clip-vit-b-16-siglip.webli", (0.5,) * 3, (0.5,) * 3)
    with pytest.raises(plbench.InputError, match="English SigLIP 1"):
        described("timm/ViT-B-16-SigLIP2")


@pytest.mark.parametrize("freeze", ["none", "stem", "stage1", "all"])
def test_the_map_holds_each_region_pooled_alone_and_then_the_image(tmp_path, model, freeze):
    images, trunk = torch.randn(3, 3, 32, 32), model.visual.trunk
    maps = maps_of(described(NAME, tmp_path / "weights", freeze=freeze), images)
    torch.testing.assert_close(maps[:, 24:, 0, 1], model.encode_image(images))
    torch.testing.assert_close(maps[:, :24, 1, 0], trunk.attn_pool(trunk.forward_features(images)[:, 2:3]))


def test_any_image_size_from_one_patch_on_loads(tmp_path, model):
    assert described(NAME, tmp_path / "weights", image_size=50).map_shape == [48, 3, 3]
    with pytest.raises(plbench.InputError, match=r"16 px wide.*image_size"):
        described(NAME, tmp_path / "weights", image_size=12)


def test_without_a_softmax_zero_shot_gives_siglips_scaled_cosines(tmp_path, model):
    backbone, images = described(NAME, tmp_path / "weights"), torch.randn(3, 3, 32, 32)
    head = ZeroShotHead(["Hot_Dog", "cat!"], backbone, softmax=False)
    texts = model.encode_text(tokens_of("a photo of a hot dog", "a photo of a cat"), normalize=True)
    expected = model.logit_scale.exp() * F.normalize(model.encode_image(images)) @ texts.T
    torch.testing.assert_close(head(maps_of(backbone, images).mean((2, 3))), expected, rtol=0, atol=1e-4)


def test_a_long_prompt_and_a_missing_tokeniser_are_explained(tmp_path, model, monkeypatch):
    backbone = described(NAME, tmp_path / "weights")
    assert clip_text.text_embeddings(backbone, ["a" * (LENGTH - 2)]).shape == (1, 24)
    with pytest.raises(plbench.InputError, match="more than SigLIP's 40 tokens"):
        clip_text.text_embeddings(backbone, ["a" * (LENGTH - 1)])
    cut_off_the_hub(monkeypatch)
    with pytest.raises(plbench.InputError, match=r"hf download timm/ViT-B-16-SigLIP tokenizer\.json"):
        clip_text.text_embeddings(backbone, ["cat"])


def test_it_is_a_backbone_and_a_teacher_but_learns_no_prompts(tmp_path, model):
    values = {"backbone": NAME, "epochs": 1, "vlpl.clip_model": NAME, "vlpl.clip_weights": str(tmp_path / "weights")}
    methods = "an,vlpl,dualcoop,scpnet,hspnet"
    results = tiny_grid(tmp_path / "runs", methods, overrides=values, weights=tmp_path / "weights").set_index("method")
    assert list(results["status"][methods.split(",")]) == ["done"] * 2 + ["declined"] * 3
    assert all("not SigLIP's; use --backbone clip-rn" in reason for reason in results["reason"][methods.split(",")[2:]])
    assert (f"pseudo labels from {NAME}",) in {
        tuple(record.method.notes) for record in read_results([tmp_path / "runs"])
    }


@pytest.mark.slow
@pytest.mark.parametrize("method", ["clip-zero-shot", "text-prior"])
def test_an_export_needs_no_network_tokeniser_or_text_encoder(tmp_path, model, command, monkeypatch, method):
    values = {"backbone": NAME, "validation": 0.25}
    values |= {"clip-zero-shot.softmax": False} if method == "clip-zero-shot" else {}
    tiny_grid(tmp_path / "runs", method, overrides=values, weights=tmp_path / "weights")
    onnx = ["--onnx"] if importlib.util.find_spec("onnxscript") else []
    status, _, message = command("export", tmp_path / "runs", "--out", tmp_path / "model", "--devices", "cpu", *onnx)
    assert status == 0, message
    (tmp_path / "weights").unlink()
    cut_off_the_hub(monkeypatch)
    monkeypatch.setenv("PLBENCH_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(clip_text, "_encoders", {})
    monkeypatch.setattr(clip_text, "TextEncoder", None)
    assert_scores_as_recorded(tmp_path, atol=1e-4)
