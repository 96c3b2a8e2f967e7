import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from redomain import RedomainError
from redomain.artifacts import pretrained_weights
from redomain.batching.sampling import sample_balanced
from redomain.engine import devices
from redomain.engine.validation import ValidationSet
from redomain.nn.backbones import Backbone
from redomain.utils.filesystem import write_atomically


@pytest.mark.parametrize(
    ("features", "dtype"),
    [({"avx512_bf16": True}, torch.bfloat16), ({"avx512_f": True, "avx2": True}, torch.float32)],
)
def test_bf16_requires_native_cpu_support(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert devices.choose_dtype("auto", torch.device("cpu")) == dtype


def test_backbone_loads_weights_file_and_rejects_mismatch(tmp_path):
    state = timm.create_model("resnet18").state_dict()
    save_file(state, tmp_path / "weights.safetensors")
    loaded = Backbone("resnet18", 32, tmp_path / "weights.safetensors").network.state_dict()
    assert all(torch.equal(state[name], value) for name, value in loaded.items())
    with pytest.raises(RedomainError, match="Cannot start resnet50"):
        Backbone("resnet50", 32, tmp_path / "weights.safetensors")


def test_weights_download_failure_raises_error(monkeypatch):
    def raise_network_error(*arguments):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_network_error)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *arguments: None)
    with pytest.raises(RedomainError, match=r"Cannot fetch timm/resnet26\.bt_in1k"):
        pretrained_weights.locate_weights("resnet26", "pretrained")


def test_validation_is_unweighted_domain_mean_over_shuffled_batches():
    classes = np.array([0] * 200 + [1] * 200 + [0] * 10)
    batches = []

    class Images:
        def load_plain(self, positions):
            batches.append(classes[positions])
            return torch.tensor([[1.0, 0.0]]).repeat(len(positions), 1)

    result = ValidationSet(Images(), classes, np.array(["a"] * 400 + ["b"] * 10))(nn.Identity())
    correct_loss, incorrect_loss = np.log1p(np.exp([-1, 1]))
    assert result == pytest.approx((((correct_loss + incorrect_loss) / 2 + correct_loss) / 2, 75))
    assert all(0.3 < batch.mean() < 0.7 for batch in batches[:-1])


def test_weights_file_with_missing_layers_is_rejected(tmp_path):
    save_file(timm.create_model("resnet18").state_dict(), tmp_path / "weights.safetensors")
    with pytest.raises(RedomainError, match=r"Cannot start resnet34.*Missing key"):
        Backbone("resnet34", 32, tmp_path / "weights.safetensors")


def test_alexnet_requires_and_loads_torchvision_weights(tmp_path, monkeypatch):
    def raise_network_error(*arguments, **options):
        raise OSError

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("requests.get", raise_network_error)
    with pytest.raises(RedomainError, match=f"Put that file in {tmp_path}/hub/checkpoints"):
        pretrained_weights.locate_weights("alexnet", "pretrained")

    reference, images = torchvision.models.alexnet().eval(), torch.rand(2, 3, 64, 64)
    name = torchvision.models.AlexNet_Weights.DEFAULT.url.rpartition("/")[2]
    torch.save(reference.state_dict(), tmp_path / "hub/checkpoints" / name)
    backbone = Backbone(
        "alexnet", 64, pretrained_weights.locate_weights("alexnet", "pretrained")
    ).eval()
    torch.testing.assert_close(
        reference.classifier[6](backbone(images)), reference(backbone.normalise(images))
    )


@pytest.mark.parametrize(
    ("name", "mean"), [("vit_tiny_patch16_224", 0.5), ("mobilenetv3_small_050", 0.485)]
)
def test_timm_model_loads_from_file_with_model_normalisation(tmp_path, name, mean):
    save_file(timm.create_model(name).state_dict(), tmp_path / "weights.safetensors")
    backbone = Backbone(name, 48, tmp_path / "weights.safetensors")
    assert backbone(torch.rand(2, 3, 48, 48)).shape == (2, backbone.width)
    assert backbone.mean[0].item() == pytest.approx(mean)


def test_digits_cnn_matches_paper_architecture():
    backbone = Backbone("digits_cnn", 32)
    assert backbone(torch.rand(2, 3, 32, 32)).shape == (2, 256)
    assert (
        sum(parameter.numel() for parameter in backbone.parameters())
        == (3 + 3 * 64) * 9 * 64 + 4 * 64
    )


def test_validation_cap_keeps_all_samples_of_small_domains():
    domains = np.repeat([0, 1, 2], [1000, 200, 10])
    chosen = sample_balanced(np.arange(0, 1210, 2), domains, 105)
    assert np.bincount(domains[chosen]).tolist() == [50, 50, 5]
    assert sample_balanced(np.arange(5, 9), domains, 105).tolist() == [5, 6, 7, 8]


def test_unsupported_image_size_raises_error():
    with pytest.raises(RedomainError, match=r"cannot take images of 24 px.*its 224"):
        Backbone("convnext_atto", 24)


def test_scratch_directory_is_exclusive_and_removed(tmp_path):
    code = """
import sys, time
from pathlib import Path
from redomain.utils.filesystem import open_scratch_directory
for _ in range(40):
    with open_scratch_directory(Path(sys.argv[1])) as directory:
        (directory / "mine").touch(exist_ok=False)
        time.sleep(0.002)
        (directory / "mine").unlink()
    time.sleep(0.02)
"""
    processes = [subprocess.Popen([sys.executable, "-c", code, tmp_path / "out"]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0] * 3
    assert list(tmp_path.iterdir()) == []


def test_atomic_write_error_names_failing_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="source"), write_atomically(tmp_path / "out"):
        (tmp_path / "source").read_bytes()
    with pytest.raises(FileNotFoundError, match="/out'"), write_atomically(tmp_path / "out"):
        pass  # no temporary file is written, so the rename fails
