"""Features of a frozen backbone, for labellers that train no network."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from redomain.artifacts.job_keys import build_labeller_source
from redomain.batching.batches import DeviceImages
from redomain.config.settings import Augment, Settings
from redomain.data.image_cache import CachedImages
from redomain.engine.stage_statistics import StageStatistics, open_recorder

# Explicit, since `Augment` defaults are not in labeller cache keys.
_AUGMENTATION = Augment(crop_scale=0.7, flip=True, jitter=0.3, grayscale=0.1)


class FeatureExtractor:
    """Computes features that the feature cache lacks. `name` prefixes its progress messages."""

    def __init__(self, backbone: str, weights: str, settings: Settings, name: str) -> None:
        self.source = build_labeller_source(backbone, weights, settings)
        self.settings, self.name = settings, name

    def extract_features(
        self,
        pixels: CachedImages,
        select_statistics: Callable[[list[StageStatistics]], list[Tensor]],
        augmentation_rng: np.random.Generator | None = None,
    ) -> np.ndarray:
        """Return, for each image, the concatenation of what `select_statistics` returns.

        With an `augmentation_rng`, the images are randomly augmented.
        """
        batches = []
        with open_recorder(self.source, self.settings, len(pixels)) as recorder:
            device_images = DeviceImages(pixels, self.source.image_size, recorder.device)
            for indices in device_images.iterate_batches(self.name):
                if augmentation_rng is None:
                    images = device_images.load_plain(indices)
                else:
                    images = device_images.load_augmented(indices, _AUGMENTATION, augmentation_rng)
                batches.append(torch.cat(select_statistics(recorder(images)[1]), 1).cpu().numpy())
        return np.concatenate(batches)


def select_moments(stages: list[StageStatistics]) -> list[Tensor]:
    """Return the mean and standard deviation of each stage."""
    return [part for stage in stages for part in (stage.mean, stage.deviation)]


def select_last_stage(stages: list[StageStatistics]) -> list[Tensor]:
    """Return the last stage's mean and class token."""
    return [stages[-1].mean, stages[-1].summary]


def standardise_features(features: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Scale to mean 0 and variance 1 over the `fitted` rows. A constant column becomes 0."""
    mean, deviation = compute_mean_and_deviation(features[fitted])
    return (features - mean) / deviation


def compute_mean_and_deviation(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return column means and standard deviations, with inf for a constant column."""
    deviation = features.std(0)
    return features.mean(0), np.where(deviation > 1e-6, deviation, np.inf)
