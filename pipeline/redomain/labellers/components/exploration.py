"""Training of stage 1's feature network, with the shared `Trainer`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.artifacts.job_keys import build_labeller_source
from redomain.artifacts.pretrained_weights import locate_weights
from redomain.batching.batches import Batch, DeviceFeatures, DeviceImages, DeviceInputs, TrainingSet
from redomain.batching.sampling import Sampler
from redomain.config.settings import Train
from redomain.engine import devices
from redomain.engine.checkpoint import Checkpoint
from redomain.engine.feature_cache import FeatureCache
from redomain.engine.gpu_memory import Workload
from redomain.engine.objective import Objective, Task, weighted
from redomain.engine.trainer import Trainer
from redomain.engine.validation import evaluation_mode
from redomain.labellers.components.heterogeneity import compute_heterogeneity_loss
from redomain.labellers.division import Sources
from redomain.nn.adapter import Adapter
from redomain.nn.backbones import Backbone
from redomain.utils.progress import Progress

_FEATURE_WIDTH = 64
_PRETRAIN_BATCH_SIZE = 32
ROUND_BATCH_SIZE = 64


class Explorer(Objective, capturable=True):
    """The heterogeneity exploration module (§5.1.1)."""

    def __init__(self, task: Task, weight: float) -> None:
        super().__init__(task)
        self.projection = nn.Sequential(
            nn.Linear(task.backbone.width, _FEATURE_WIDTH), nn.BatchNorm1d(_FEATURE_WIDTH)
        )
        self.classifier = nn.Linear(_FEATURE_WIDTH, task.class_count)
        self.weight, self.is_exploring, self.trains_head = weight, False, True

    def features(self, images: Tensor) -> Tensor:
        """Return the projected features on which heterogeneity is measured."""
        return self.projection(self.backbone(images))

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the terms of Eq. 4, or only cross-entropy unless `exploring`."""
        features = self.features(batch.images)
        terms = {"classification": F.cross_entropy(self.classifier(features), batch.classes)}
        if self.is_exploring:
            loss, _ = compute_heterogeneity_loss(features, batch.classes, batch.domains)
            terms |= weighted("heterogeneity", self.weight, loss)
        return terms

    def parameter_groups(self) -> list[dict[str, Any]]:
        modules = [self] if self.trains_head else [self.backbone, self.projection]
        return [{"params": [weight for module in modules for weight in module.parameters()]}]


def build_train_settings(steps: int, lr: float) -> Train:
    """Return stage 1's settings, all explicit: `Train` defaults are not in labeller cache keys."""
    return Train(
        steps=steps,
        epochs=None,
        optimizer="adam",
        lr=lr,
        head_lr_factor=1.0,
        lr_schedule="constant",
        lr_warm_up=0.0,
        lr_decay_at=(),
        dropout=0.0,
        batchnorm_per_domain=False,
        weight_decay=1e-6,
        selection="last",
        validate_every=0.1,
        keep_snapshots=False,
    )


def acquire_exploration_device(
    sources: Sources, backbone: str
) -> AbstractContextManager[torch.device]:
    """Acquire a device with enough memory for an `Exploration` of `sources`."""
    if sources.settings.train.freeze_backbone:
        return nullcontext(devices.configure_process(torch.device("cpu")))
    image_size = sources.settings.train.image_size
    workload = Workload(backbone, image_size, len(sources.classes), ROUND_BATCH_SIZE)
    return devices.acquire_device(sources.settings.compute, workload)


class Exploration:
    """Trains an `Explorer` on the fitted source images, one phase per call of `train`.

    With `train.freeze_backbone`, an adapter on the backbone's cached features takes its place.
    """

    def __init__(
        self, sources: Sources, device: torch.device, backbone: str, weights: str, weight: float
    ) -> None:
        self.sources, self.classes = sources, sources.classes[sources.fitted]
        settings, pixels = sources.settings, sources.pixels()
        masks, image_size = (sources.fitted, ~sources.fitted), settings.train.image_size
        inputs: list[DeviceInputs]
        torch.default_generator.manual_seed(sources.seed)
        if settings.train.freeze_backbone:
            cache = FeatureCache(build_labeller_source(backbone, weights, settings), settings)
            features = cache.load_embeddings(pixels)
            inputs = [DeviceFeatures(features[mask]) for mask in masks]
            adapter = Adapter(features.shape[1])
            adapter.fit_standardisation(features[sources.fitted])
            network = cast(Backbone, adapter)
        else:
            inputs = [DeviceImages(pixels.select(mask), image_size, device) for mask in masks]
            dtype = devices.choose_dtype(settings.train.precision, device)
            network = Backbone(backbone, image_size, locate_weights(backbone, weights), dtype=dtype)
        self._fitted_images, self._unfitted_images = inputs
        task = Task(network, sources.classes.max() + 1, sources.count, len(self.classes))
        self.explorer = Explorer(task, weight).to(device)
        checkpoint_seconds = sources.settings.compute.checkpoint_seconds
        self.checkpoint = Checkpoint(sources.scratch_directory, sources.job_key, checkpoint_seconds)

    def _get_batch_size(self, exploring: bool) -> int:
        return min(len(self.classes), ROUND_BATCH_SIZE if exploring else _PRETRAIN_BATCH_SIZE)

    def count_images(self, epochs: int, exploring: bool) -> int:
        """Return the number of images in `epochs` epochs, without incomplete batches."""
        return epochs * (len(self.classes) - len(self.classes) % self._get_batch_size(exploring))

    def train(
        self,
        domains: np.ndarray | None,
        epochs: int,
        lr: float,
        seed: int,
        class_subsets: bool = False,
        progress: Progress | None = None,
        progress_offset: int = 0,
    ) -> Sampler:
        """Run one training phase, and return its sampler.

        Args:
            domains: The fitted images' domains for Eq. 4, or None for cross-entropy alone.
            epochs: Number of passes over the fitted images.
            lr: Learning rate.
            seed: Seed of the sampler.
            class_subsets: Whether to sample batches so that classes have pairs in each domain.
            progress: Counts images rather than steps, since phases differ in batch size.
            progress_offset: Number of images that earlier phases processed.
        """
        self.explorer.is_exploring, self.explorer.trains_head = domains is not None, domains is None
        single_domain = np.zeros(len(self.classes), int)
        batch_size = self._get_batch_size(self.explorer.is_exploring)
        steps = self.count_images(epochs, self.explorer.is_exploring) // batch_size
        paired_domain_count = self.sources.count if class_subsets else 0
        sampler = Sampler(single_domain, self.classes, batch_size, seed, paired_domain_count)
        domains = single_domain if domains is None else domains
        data = TrainingSet(self._fitted_images, self.classes, domains, sampler, None)
        if steps:
            train_settings = build_train_settings(steps, lr)
            use_cuda_graphs = self.sources.settings.compute.cuda_graphs
            trainer = Trainer(
                self.explorer, data, train_settings, self.sources.name, cuda_graphs=use_cuda_graphs
            )
            reporter = progress or Progress(self.sources.name, steps * batch_size, "images")
            trainer.fit(
                self.checkpoint,
                lambda step, _: reporter.update(progress_offset + step * batch_size),
            )
        return sampler

    def extract_features(self) -> Tensor:
        """Return every source image's features, in eval mode so that batching has no effect."""
        features, fitted = (
            torch.empty(len(self.sources.fitted), _FEATURE_WIDTH),
            self.sources.fitted,
        )
        for images, mask in [(self._fitted_images, fitted), (self._unfitted_images, ~fitted)]:
            indices = np.flatnonzero(mask)
            with evaluation_mode(self.explorer):
                for batch in images.iterate_batches(f"{self.sources.name}, features"):
                    inputs = images.load_plain(batch)
                    features[indices[batch]] = self.explorer.features(inputs).cpu()
        return features
