"""Base class for training objectives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from redomain.batching.batches import Batch, TrainingSet
from redomain.config.settings import Train
from redomain.engine.lr_schedule import compute_schedule_factor
from redomain.engine.selection import Selection, build_selection_rule
from redomain.engine.validation import ValidationSet
from redomain.nn.backbones import Backbone


@dataclass(frozen=True)
class Task:
    """The backbone and the dataset dimensions from which an objective is built."""

    backbone: Backbone
    class_count: int
    domain_count: int
    image_count: int  # of the training set


class TrainingRun(Protocol):
    """The interface of the trainer that an objective's hooks receive."""

    data: TrainingSet
    step: int
    steps: int
    settings: Train
    optimizer: Optimizer
    validation: ValidationSet | None

    def reset_optimizer(self) -> None:
        """Rebuild the optimiser from `parameter_groups`, discarding its state."""


class Objective(nn.Module):
    """A network and its losses. The trainer handles batches, optimisation and model selection.

    Parameters are trained, averaged and saved. A buffer registered with `persistent=False` is
    training state: it is checkpointed, but neither averaged nor saved with the model.

    A class declared with `capturable=True` has its step replayed as a CUDA graph on a GPU, so
    `losses` is not called in every step. It must then update buffers in place, draw random numbers
    only on the device, and ignore `batch.spans`. The step is captured again whenever `before_step`
    changes a number, flag or string attribute of the objective. Subclasses do not inherit this.
    """

    is_capturable: ClassVar[bool] = False
    predicts_from_batch = False  # whether an image's logits depend on the rest of its batch
    needs_class_pairs = False  # whether a batch needs same-class images from several domains
    images_per_domain: int | None = None  # per batch; overrides the protocol's value if set
    # For `train.batchnorm_per_domain`: the image count of each domain, in batch order. The trainer
    # sets it in each step. A method that passes the backbone other images sets it in `losses`.
    domain_sizes: Sequence[int] = ()

    def __init_subclass__(cls, capturable: bool = False) -> None:
        cls.is_capturable = capturable

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.backbone = task.backbone
        self.classifier = nn.Linear(task.backbone.width, task.class_count)

    def forward(self, images: Tensor) -> Tensor:
        """Return the class logits of `images`."""
        return self.classifier(self.backbone(images))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted loss terms of `batch` by name. The trainer minimises their sum.

        A term that is exactly 0 counts as idle, and the trainer reports its number of idle steps.
        """
        raise NotImplementedError

    def update_weights(self, batch: Batch, optimizer: Optimizer) -> dict[str, Tensor]:
        """Take one optimiser step on the sum of `losses`, and return the terms to log.

        Override it for a step that is not the gradient of one loss. Gradients start as None.
        """
        terms = self.losses(batch)
        torch.stack(list(terms.values())).sum().backward()
        optimizer.step()
        return terms

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimiser's parameter groups.

        A group may override optimiser options, or scale its learning rate with `lr_factor`.
        """
        return [{"params": list(self.parameters())}]

    def before_step(self, run: TrainingRun) -> None:
        """Hook that runs before each step's batch is sampled."""

    def after_selection(self, run: TrainingRun) -> None:
        """Hook that runs once after training, when the objective has the selected weights."""

    def compute_lr_factor(self, run: TrainingRun) -> float:
        """Return this step's multiplier of every learning rate. It runs after `before_step`."""
        return compute_schedule_factor(run.settings, run.step, run.steps)

    def build_selection(self, settings: Train, step_count: int) -> Selection:
        """Return the model selection rule for a run of `step_count` steps."""
        return build_selection_rule(settings.selection, settings.swad_threshold)


def weighted(name: str, weight: float, term: Tensor) -> dict[str, Tensor]:
    """Return `{name: weight * term}`, or `{}` if `weight` is 0, so that it is not counted idle."""
    return {name: weight * term} if weight else {}
