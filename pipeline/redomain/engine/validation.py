"""Validation loss and accuracy, over domains or over (class, domain) groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast, runtime_checkable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.batching.batches import INFERENCE_BATCH_SIZE, DeviceInputs
from redomain.batching.transfer import upload


class ValidationResult(NamedTuple):
    """The loss and the accuracy in percent, reduced as `ValidationSet.metric` says."""

    loss: float
    accuracy: float


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode and disable gradients, for the duration of the context."""
    was_training = model.training
    model.eval()
    with torch.no_grad():
        yield
    model.train(was_training)


def iterate_scoring_batches(domains: np.ndarray) -> Iterator[np.ndarray]:
    """Yield single-domain batches of image indices, in a deterministic shuffled order.

    MTL and ARM predict from the whole batch, so a batch sorted by class would leak the label.
    """
    for domain in np.unique(domains):
        indices = np.random.RandomState(0).permutation(np.flatnonzero(domains == domain))
        yield from np.array_split(indices, -(-len(indices) // INFERENCE_BATCH_SIZE))


@dataclass(frozen=True)
class ValidationSet:
    """Labelled validation images. Calling it with a model evaluates that model.

    Attributes:
        domains: The dataset's given domains, regardless of the labeller.
        groups: An index of each image's class and of its domain from the labeller.
        metric: `domain_mean`, `group_mean` or `worst_group`.
    """

    images: DeviceInputs
    classes: np.ndarray
    domains: np.ndarray
    groups: np.ndarray | None = None
    metric: str = "domain_mean"

    def __call__(self, model: nn.Module) -> ValidationResult:
        batches, batch_metrics = list(iterate_scoring_batches(self.domains)), []
        with evaluation_mode(model):
            for batch in batches:
                logits = model(self.images.load_plain(batch))
                classes = upload(self.classes[batch], logits.device)
                batch_metrics.append(_compute_image_metrics(logits, classes))
        by_image = torch.cat(batch_metrics).cpu().numpy()
        cells = self.domains if self.metric == "domain_mean" or self.groups is None else self.groups
        cells = np.unique(cells[np.concatenate(batches)], return_inverse=True)[1]
        losses, accuracies = (
            np.bincount(cells, values) / np.bincount(cells) for values in by_image.T
        )
        if self.metric == "worst_group":
            return ValidationResult(float(losses.max()), float(accuracies.min()))
        return ValidationResult(float(losses.mean()), float(accuracies.mean()))


@runtime_checkable
class SupportsRefit(Protocol):
    """An objective that fits part of itself on the validation images, after training."""

    def refit(self, validation: ValidationSet, seed: int) -> None: ...


def cross_validate_refit(
    model: nn.Module, first: ValidationSet, second: ValidationSet, seed: int
) -> ValidationResult:
    """Return the mean result of a `SupportsRefit` model, refitted on one set, on the other."""
    results = []
    for fitted, scored in ((first, second), (second, first)):
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        cast(SupportsRefit, model).refit(fitted, seed)
        results.append(scored(model))
        model.load_state_dict(state)
    return ValidationResult(*np.mean(results, 0).tolist())


def _compute_image_metrics(logits: Tensor, classes: Tensor) -> Tensor:
    """Return [image, (loss, accuracy)], where an image's accuracy is 0 or 100."""
    losses = F.cross_entropy(logits, classes, reduction="none").double()
    return torch.stack([losses, 100.0 * (logits.argmax(1) == classes)], 1)
