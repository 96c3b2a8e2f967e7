"""The training steps of baseline.py, implemented with redomain's trainer."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from redomain.artifacts import pretrained_weights
from redomain.batching.batches import DeviceImages, TrainingSet, build_training_set
from redomain.batching.sampling import Sampler
from redomain.config.settings import Settings, resolve_settings
from redomain.data.dataset import Dataset
from redomain.engine import devices, model_io
from redomain.engine.objective import Task
from redomain.engine.trainer import Trainer
from redomain.labellers.components.exploration import Explorer, build_train_settings
from redomain.nn.backbones import Backbone

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def build_header(method: str, settings: Settings, classes: np.ndarray) -> dict:
    """Return the minimal model header from which `method` can be built."""
    return {
        "method": method,
        "options": settings.get_options("stage2", method),
        "train": asdict(settings.train),
        "classes": np.unique(classes).tolist(),
        "domains": 3,
    }


def build_trainer(prepared_directory: Path, method: str, overrides: dict) -> Trainer:
    """Return a trainer for `method` on three domains, in the paper preset with `overrides`."""
    settings = resolve_settings({"preset": "paper"}, overrides)
    train_settings = settings.train
    pixels, classes, domains = _load_sources(prepared_directory, train_settings.image_size)
    header = build_header(method, settings, classes)
    weights_file = pretrained_weights.locate_weights(
        train_settings.backbone, train_settings.weights
    )
    dtype = devices.choose_dtype(train_settings.precision, DEVICE)
    objective = model_io.build_objective(header, DEVICE, dtype, weights_file, len(classes))
    images = DeviceImages(pixels, train_settings.image_size, DEVICE)
    data = build_training_set(images, classes, domains, train_settings, 0)
    return Trainer(objective, data, train_settings, method, cuda_graphs=True)


def build_stage2_step(
    prepared_directory: Path, precision: str = "auto", use_cuda_graphs: bool = True
) -> Callable[[], None]:
    """Return a function that runs one step of HTCL's stage 2."""
    trainer = build_trainer(prepared_directory, "htcl", {"train.precision": precision})
    trainer.is_capture_enabled &= use_cuda_graphs
    return trainer.take_step


def build_fvd_step(prepared_directory: Path) -> Callable[[], None]:
    """Return a function that runs one FVD step after the warm-up."""
    return build_trainer(
        prepared_directory, "fvd", {"protocol": "fvd", "stage2.fvd.warm_up": 0}
    ).take_step


def build_stage1_step(prepared_directory: Path) -> Callable[[], None]:
    """Return a function that runs one step of HTCL's stage 1, with the heterogeneity loss."""
    pixels, classes, domains = _load_sources(prepared_directory, 224)
    weights_file = pretrained_weights.locate_weights("resnet18", "pretrained")
    dtype = devices.choose_dtype("auto", DEVICE)
    backbone = Backbone("resnet18", 224, weights_file, dtype=dtype)
    explorer = Explorer(Task(backbone, classes.max() + 1, 3, len(classes)), weight=0.01)
    explorer.is_exploring, explorer.trains_head = True, False
    sampler = Sampler(np.zeros(len(classes)), classes, 64, seed=0)
    data = TrainingSet(DeviceImages(pixels, 224, DEVICE), classes, domains, sampler, None)
    return Trainer(
        explorer, data, build_train_settings(5000, 1e-3), "stage 1", cuda_graphs=True
    ).take_step


def _load_sources(prepared_directory: Path, image_size: int) -> tuple:
    """Return the pixels, class indices and domain indices of the first three domains."""
    devices.configure_process(DEVICE)
    dataset = Dataset(prepared_directory)
    rows = dataset.samples[dataset.samples["domain"].isin(dataset.samples["domain"].unique()[:3])]
    classes, domains = (pd.factorize(rows[name], sort=True)[0] for name in ("class_name", "domain"))
    return dataset.load_pixels(rows["path"], image_size, prepared_directory), classes, domains
