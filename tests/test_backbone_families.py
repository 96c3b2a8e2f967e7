"""timm's families, with random weights. REDOMAIN_ALL_BACKBONES=1 tests one model of each."""

import io
import os
from pathlib import Path

import pytest
import requests
import timm
import torch
from safetensors.torch import load

from redomain import RedomainError
from redomain.artifacts import pretrained_weights
from redomain.engine.model_io import serialise_tensors
from redomain.nn.backbones import Backbone

# Hidden layers or several classifiers in the head, tied weights, a strided 1 × 1 stem, 3-D kernels.
UNUSUAL = ["convformer_s18", "levit_128s", "repvit_m0_9", "coat_lite_tiny", "fastvit_t8"]
UNUSUAL += ["lambda_resnet26t"]
SMALLEST_OF_EACH_FAMILY = Path(__file__).with_name("timm_families.txt").read_text().split()
NAMES = UNUSUAL + SMALLEST_OF_EACH_FAMILY * bool(os.environ.get("REDOMAIN_ALL_BACKBONES"))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "convformer_s18"))
        for name in dict.fromkeys(NAMES)
    ],
)
def test_backbone_loads_backpropagates_and_serialises(tmp_path, name):
    file = tmp_path / "weights.safetensors"
    file.write_bytes(serialise_tensors(timm.create_model(name).state_dict(), {}))
    try:
        backbone = Backbone(name, 64, file)
    except RedomainError as error:
        assert "cannot take images of 64 px" in str(error)
        backbone = Backbone(name, timm.models.get_pretrained_cfg(name).input_size[-1], file)
    file.unlink()
    images = torch.rand(2, 3, backbone.image_size, backbone.image_size)
    backbone(images).square().mean().backward()

    restored = Backbone(name, backbone.image_size)
    restored.load_state_dict(load(serialise_tensors(backbone.state_dict(), {})))
    with torch.no_grad():
        torch.testing.assert_close(restored.eval()(images), backbone.eval()(images))


def test_url_only_weights_use_torch_hub_cache(tmp_path, monkeypatch):
    urls = []

    def return_other_content(url, **options):
        urls.append(url)
        response = requests.Response()
        response.status_code, response.raw = 200, io.BytesIO(b"weights")
        return response

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("requests.get", return_other_content)
    with pytest.raises(RedomainError, match="does not start with 4bb0ce65"):
        pretrained_weights.locate_weights("legacy_seresnet18", "pretrained")
    assert urls == [timm.models.get_pretrained_cfg("legacy_seresnet18").url]
    assert not list(tmp_path.glob("hub/checkpoints/*"))

    monkeypatch.setattr(pretrained_weights, "hash_file", lambda _: "4bb0ce65" * 8)
    file = pretrained_weights.locate_weights("legacy_seresnet18", "pretrained")
    assert file == tmp_path / "hub/checkpoints/seresnet18-4bb0ce65.pth"
    assert file.read_bytes() == b"weights"
