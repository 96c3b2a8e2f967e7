"""Held-out heterogeneity H of any division, under fixed training settings.

A small network on frozen features trains on Eq. 4 with half of each class, and H (Eq. 9) is
measured on the other half. The split, initialisation and batches are the same for every division.
"""

import numpy as np
import torch
from torch import nn

from redomain.batching.batches import DeviceFeatures, TrainingSet
from redomain.batching.sampling import Sampler
from redomain.config.settings import Settings
from redomain.data.image_cache import CachedImages
from redomain.engine.objective import Task
from redomain.engine.trainer import Trainer
from redomain.engine.validation import evaluation_mode
from redomain.labellers.components.exploration import (
    ROUND_BATCH_SIZE,
    Explorer,
    build_train_settings,
)
from redomain.labellers.components.feature_extractor import (
    FeatureExtractor,
    select_moments,
    standardise_features,
)
from redomain.labellers.components.heterogeneity import compute_sampled_heterogeneity

_TRAIN_STEPS = 600
_HETEROGENEITY_WEIGHT = 0.01
_HIDDEN_WIDTH = 256
_SCORING_EPOCHS = 5
_PAIRS_ACROSS = 4  # fixed, so that the batches do not depend on the division


def extract_frozen_features(pixels: CachedImages, settings: Settings) -> np.ndarray:
    """Return per-stage feature moments of the backbone in the `stage1.htcl` options."""
    options = settings.get_options("stage1", "htcl")
    extractor = FeatureExtractor(options["backbone"], options["weights"], settings, "Describing")
    return extractor.extract_features(pixels, select_moments)


def compute_held_out_heterogeneity(
    features: np.ndarray, classes: np.ndarray, domains: np.ndarray
) -> float | None:
    """Train the probe on half of each class, and return H on the rest (None without pairs)."""
    shuffled = np.random.RandomState(0).permutation(len(classes))
    is_train: np.ndarray = np.zeros(len(classes), bool)
    is_train[shuffled[np.argsort(classes[shuffled], kind="stable")][::2]] = True
    inputs = torch.tensor(standardise_features(features, is_train))

    def build_sampler(mask: np.ndarray) -> Sampler:
        batch_size = min(ROUND_BATCH_SIZE, mask.sum())
        return Sampler(np.zeros(mask.sum()), classes[mask], batch_size, 0, _PAIRS_ACROSS)

    torch.default_generator.manual_seed(0)
    backbone = _ProbeBackbone(inputs.shape[1])
    task = Task(backbone, classes.max() + 1, domains.max() + 1, is_train.sum())  # type: ignore[arg-type]
    explorer = Explorer(task, _HETEROGENEITY_WEIGHT)
    explorer.is_exploring = True
    feature_rows = DeviceFeatures(inputs[is_train])
    data = TrainingSet(
        feature_rows, classes[is_train], domains[is_train], build_sampler(is_train), None
    )
    trainer = Trainer(explorer, data, build_train_settings(_TRAIN_STEPS, lr=1e-3), "H")
    for _ in range(_TRAIN_STEPS):
        trainer.take_step()
    with evaluation_mode(explorer):
        held_out_features = explorer.features(inputs[~is_train])
    return compute_sampled_heterogeneity(
        held_out_features, domains[~is_train], build_sampler(~is_train), _SCORING_EPOCHS
    )


class _ProbeBackbone(nn.Sequential):
    width = _HIDDEN_WIDTH

    def __init__(self, in_features: int) -> None:
        super().__init__(nn.Linear(in_features, _HIDDEN_WIDTH), nn.ReLU())
