"""Tests that require a GPU. They are skipped without one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import redomain
from helpers import CHECKPOINT_EVERY_STEP, TINY_SETTINGS, interrupt_at
from redomain.batching import batches
from redomain.batching.batches import DeviceImages, build_training_set
from redomain.config import registry
from redomain.config.settings import Augment, Train
from redomain.engine.checkpoint import Checkpoint
from redomain.engine.objective import Task
from redomain.engine.predictor import Predictor
from redomain.engine.trainer import Trainer
from redomain.methods.erm import ERM
from redomain.nn.backbones import Backbone

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
METHODS = registry.list_plugins("method")
CPU, GPU = torch.device("cpu"), torch.device("cuda")
GPU_SETTINGS = TINY_SETTINGS | {
    "compute.device": "cuda",
    "compute.jobs_per_gpu": 0,
    "compute.cuda_graphs": True,
}
CAPTURABLE_METHODS = [name for name, plugin in METHODS.items() if plugin.load().is_capturable]


def make_trainer(pixels, method, backbone="small_cnn", dtype=torch.float32, **settings):
    """With 40 steps, IRM and VREx change phase at step 4, FVD at 5, and the rate at 10."""
    torch.manual_seed(0)
    train_settings = replace(
        Train(steps=40, lr=1e-3, lr_decay_at=(0.25,), image_size=32), **settings
    )
    labels = np.arange(len(pixels))
    images = DeviceImages(pixels, train_settings.image_size, GPU)
    data = build_training_set(images, labels % 3, labels // 30, train_settings, 0)
    network = Backbone(
        backbone, train_settings.image_size, None, train_settings.freeze_batchnorm, dtype
    )
    method = METHODS[method].load() if isinstance(method, str) else method
    return Trainer(
        method(Task(network, 3, 3, len(labels))), data, train_settings, "test", cuda_graphs=True
    )


def train_to_end(trainer, directory):
    """Return the selected weights with all buffers, and the logged terms."""
    record = trainer.fit(Checkpoint(directory, "test", 0))
    objective = trainer.objective
    return dict(objective.named_parameters()) | dict(objective.named_buffers()), record["history"]


@pytest.mark.parametrize("name", METHODS)
def test_eager_step_does_not_synchronise(pixels, name):
    trainer = make_trainer(pixels, name, "resnet18", torch.bfloat16, steps=4)
    trainer.is_capture_enabled = False
    trainer.take_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.take_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.isfinite().all() for weight in trainer.objective.parameters())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in CAPTURABLE_METHODS),
        ("htcl", {"backbone": "resnet18", "dtype": torch.bfloat16}),
        ("fvd", {"optimizer": "sgd", "selection": "best", "freeze_batchnorm": False}),
    ],
)
def test_captured_training_equals_eager_training(pixels, tmp_path, name, settings):
    settings = settings | {"validate_every": 0.1}
    eager, captured = (make_trainer(pixels, name, **settings) for _ in range(2))
    eager.is_capture_enabled = False
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected = train_to_end(eager, tmp_path / "eager")
        actual = train_to_end(captured, tmp_path / "captured")
    assert captured.captured.graph is not None
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["htcl", "fvd", "irm", "mtl"])
def test_resumed_capture_equals_uninterrupted_capture(pixels, tmp_path, monkeypatch, name):
    def train(directory):
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            return train_to_end(make_trainer(pixels, name, validate_every=0.1), directory)

    expected = train(tmp_path / "uninterrupted")
    steps = interrupt_at(monkeypatch, 15)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "resumed")
    torch.testing.assert_close(train(tmp_path / "resumed"), expected, rtol=1e-4, atol=1e-5)
    assert steps[15] == 14


def test_captured_step_with_streamed_images_matches_resident(pixels, tmp_path, monkeypatch):
    resident = make_trainer(pixels, "erm", validate_every=0.1)
    monkeypatch.setattr(batches, "_fits_on_device", lambda size, device: False)
    streamed = make_trainer(pixels, "erm", validate_every=0.1)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected = train_to_end(resident, tmp_path / "resident")
        actual = train_to_end(streamed, tmp_path / "streamed")
    assert streamed.data.images.resident is None and streamed.captured.graph is not None
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("capturable", [False, True])
def test_method_that_reads_device_values_runs_eagerly(pixels, capturable):
    losses = []

    class Logged(ERM, capturable=capturable):
        def losses(self, batch):
            terms = super().losses(batch)
            losses.append(terms["classification"].item())
            return terms

    trainer = make_trainer(pixels, Logged)
    for _ in range(6):
        trainer.take_step()
    assert len(set(losses)) == 6


def test_gpu_batches_match_cpu(pixels):
    def load_batches(device):
        images, positions = DeviceImages(pixels, 24, device), np.arange(len(pixels))
        augmented = images.load_augmented(positions, Augment(), np.random.default_rng(0))
        return images.load_plain(positions).cpu(), augmented.cpu()

    # The CPU rounds to 8 bits after resizing each axis.
    torch.testing.assert_close(load_batches(GPU), load_batches(CPU), rtol=0, atol=1.1 / 255)


@pytest.mark.parametrize("name", registry.list_plugins("labeller"))
def test_labeller_labels_all_source_images(prepared, split, tmp_path, name):
    file = redomain.labels(prepared, tmp_path / "labels", name, split=split, settings=GPU_SETTINGS)
    labels = pd.read_parquet(file)
    assert labels["given_domain"].value_counts().to_dict() == {"blue": 30, "green": 30}
    assert set(labels["domain"]) <= {0, 1}


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("htcl", {}),
        ("fvd", {"train.selection": "best", "train.optimizer": "sgd", "train.lr": 0.02}),
    ],
)
def test_interrupted_training_resumes_and_learns(
    prepared, split, tmp_path, monkeypatch, method, changes
):
    settings = GPU_SETTINGS | CHECKPOINT_EVERY_STEP | changes | {"train.steps": 60}
    arguments = (prepared, tmp_path / "model", split, None, method, settings)
    executed_steps = interrupt_at(monkeypatch, 41)
    with pytest.raises(KeyboardInterrupt):
        redomain.train(*arguments)
    scores = redomain.evaluate(
        redomain.train(*arguments), prepared, split=split, settings=GPU_SETTINGS
    )
    assert executed_steps == [*range(41), *range(40, 60)]
    assert scores["val_accuracy"] > 80


def test_gpu_predictions_match_cpu(prepared, split, pixels, tmp_path):
    model = redomain.train(prepared, tmp_path / "model", split, settings=GPU_SETTINGS)

    def read_batch(batch):  # crop to the model's input size, so that resizing cannot differ
        return batch, pixels.read(batch)[:, :24, :24]

    on_gpu, on_cpu = (
        Predictor(model, device).classify(read_batch, np.zeros(len(pixels)))
        for device in (GPU, CPU)
    )
    pd.testing.assert_frame_equal(on_gpu, on_cpu, rtol=0, atol=1e-5)
