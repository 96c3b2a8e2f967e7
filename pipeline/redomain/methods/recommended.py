"""The recommended method: ERM from a linear probe, near the backbone's native resolution.

docs/results/README.md has the ablation of each component, including the rejected ones.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import (
    INFERENCE_BATCH_SIZE,
    Batch,
    DeviceFeatures,
    DeviceInputs,
    TrainingSet,
)
from redomain.engine.objective import Objective, Task, TrainingRun
from redomain.engine.validation import evaluation_mode
from redomain.kinds import NonNegativeInt, PositiveFloat, Weight
from redomain.methods.common import count_training_groups
from redomain.nn.adapter import Adapter
from redomain.nn.backbones import Backbone
from redomain.nn.logistic_regression import (
    compute_log_priors,
    count_groups,
    fit_logistic_regression,
)
from redomain.utils.progress import track_batches

COMPARES_DOMAINS = False
CORRECTS_SHORTCUTS = True
_MIN_IMAGES_PER_CLASS = 10  # for fitting the head when there are many classes
_MAX_LOGIT_COUNT = 10**8  # images × classes; the solver holds several copies
_SHORTCUT_LR_FACTOR = 0.1
_SHORTCUT_WARM_UP = 0.2  # of the steps
_TEMPERATURE_FACTORS = (0.8, 1.0, 1.25, 1.6, 2.0, 2.5)  # the candidates after fine-tuning


class _HeadSample(NamedTuple):
    """The training images on which the head is fitted."""

    features: Tensor
    classes: Tensor
    log_priors: Tensor | None  # [image, class]: log p(class | domain), if there is a shortcut


class Recommended(Objective, capturable=True):
    """Fits the head by logistic regression, then fine-tunes on upscaled images.

    If the labeller found a shortcut, both use logit adjustment by its domains, and the head is
    fitted again at the end.

    Args:
        head_images: Approximate number of images to fit the head on. 0 keeps the random head.
        enlarge: Upscaling factor passed to `Backbone.enlarge`.
        lr_factor: Multiplier of the learning rate.
        temperature: Multiplier of the log priors that adjust the logits. It is above 1 because
            inferred domains understate how closely the true ones follow the classes.
    """

    offsets: Tensor

    def __init__(
        self,
        task: Task,
        *,
        head_images: NonNegativeInt = 1000,
        enlarge: PositiveFloat = 1.5,
        lr_factor: PositiveFloat = 1.0,
        temperature: Weight = 1.2,
    ) -> None:
        super().__init__(task)
        self.head_images, self.lr_factor, self.pixel_ratio = head_images, lr_factor, 1.0
        self.temperature = temperature
        shape = (task.domain_count, task.class_count)
        self.register_buffer("offsets", torch.zeros(shape), persistent=False)
        if isinstance(self.backbone, Backbone):  # an adapter has no image size
            self.backbone.enlarge(enlarge)
            self.pixel_ratio = (self.backbone.image_size / self.backbone.input_size) ** 2

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters()), "lr_factor": self.lr_factor}]

    def before_step(self, run: TrainingRun) -> None:
        if run.step == 0 and run.data.has_shortcut:
            log_priors = compute_log_priors(count_training_groups(self, run))
            self.offsets.copy_(self.temperature * log_priors)
        # A random head distorts the features in fine-tuning (Kumar et al., 2022). Frozen features
        # need a fitted head only for the correction.
        corrects_adapter = isinstance(self.backbone, Adapter) and run.data.has_shortcut
        if run.step == 0 and (self._fits_head_on_images or (corrects_adapter and self.head_images)):
            self._fit_head(self._extract_head_sample(run.data), self.temperature)

    def compute_lr_factor(self, run: TrainingRun) -> float:
        """With a shortcut, fine-tune at a lower rate, after a warm-up.

        The priors alone fit the majority, so constant logits have a low loss. At the full rate the
        features collapse to that solution, and the few minority images do not restore them.
        """
        factor = super().compute_lr_factor(run)
        if run.data.has_shortcut and self._fits_head_on_images:
            factor *= _SHORTCUT_LR_FACTOR * min(1, (run.step + 1) / (_SHORTCUT_WARM_UP * run.steps))
        return factor

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        # Subsample the batch to offset upscaling, so that a step has as many pixels as in ERM.
        image_count = max(2, round(self.pixel_ratio * len(batch.classes)))
        indices = (
            torch.arange(image_count, device=batch.classes.device)
            * len(batch.classes)
            // image_count
        )
        self.domain_sizes = [
            -(-span.stop * image_count // len(batch.classes))
            + (-span.start * image_count // len(batch.classes))
            for span in batch.spans
        ]
        logits = self(batch.images[indices]) + self.offsets[batch.domains[indices]]
        return {"classification": F.cross_entropy(logits, batch.classes[indices])}

    def after_selection(self, run: TrainingRun) -> None:
        """After fine-tuning past a shortcut, fit the head again.

        The backbone has partly memorised the minority images, which weakens the correction by an
        unknown amount. So the validation loss chooses the temperature.
        """
        if not (run.data.has_shortcut and run.validation and self._fits_head_on_images):
            return
        sample = self._extract_head_sample(run.data)
        images = run.validation.images
        validation = replace(
            run.validation,
            images=DeviceFeatures(self._extract_features(images, np.arange(len(images)))),
        )
        losses = {}
        for factor in _TEMPERATURE_FACTORS:
            self._fit_head(sample, factor * self.temperature)
            losses[factor] = validation(self.classifier).loss
        self._fit_head(sample, min(losses, key=losses.__getitem__) * self.temperature)

    @property
    def _fits_head_on_images(self) -> bool:
        is_image_backbone = isinstance(self.backbone, Backbone)
        return is_image_backbone and self.backbone.is_pretrained and self.head_images > 0

    def _extract_features(self, images: DeviceInputs, indices: np.ndarray) -> Tensor:
        batches = np.array_split(indices, -(-len(indices) // INFERENCE_BATCH_SIZE))
        with evaluation_mode(self):
            return torch.cat(
                [
                    self.backbone(images.load_plain(batch))
                    for batch in track_batches("Fitting the head", batches)
                ]
            )

    def _extract_head_sample(self, data: TrainingSet) -> _HeadSample:
        class_count, domain_count = self.task.class_count, self.task.domain_count
        indices = _sample_per_class(data, count_images_per_class(self.head_images, class_count))
        classes, domains = torch.tensor(data.classes[indices]), torch.tensor(data.domains[indices])
        log_priors = None
        if data.has_shortcut:
            counts = count_groups(classes, domains, class_count, domain_count)
            log_priors = compute_log_priors(counts)[domains]
        return _HeadSample(self._extract_features(data.images, indices).cpu(), classes, log_priors)

    @torch.no_grad()
    def _fit_head(self, sample: _HeadSample, temperature: float) -> None:
        offsets = None if sample.log_priors is None else temperature * sample.log_priors
        weight, bias = fit_logistic_regression(
            sample.features, sample.classes, self.task.class_count, offsets
        )
        self.classifier.weight.copy_(weight)
        self.classifier.bias.copy_(bias)


def count_images_per_class(image_count: int, class_count: int) -> int:
    """Return the per-class sample size for the head, bounded by the solver's memory use."""
    return min(
        max(_MIN_IMAGES_PER_CLASS, image_count // class_count),
        max(1, _MAX_LOGIT_COUNT // class_count**2),
    )


def _sample_per_class(data: TrainingSet, max_count: int) -> np.ndarray:
    """Return the sorted indices of at most `max_count` random images of each class.

    With a shortcut, it takes them from each domain in turn, so that small groups stay whole.
    """
    shuffled = pd.Series(np.random.default_rng(data.sampler.seed).permutation(len(data.classes)))
    if data.has_shortcut:
        ranks = shuffled.groupby([data.classes[shuffled], data.domains[shuffled]]).cumcount()
        shuffled = shuffled.iloc[np.argsort(ranks.to_numpy(), kind="stable")]
    return np.sort(shuffled.groupby(data.classes[shuffled]).head(max_count))
