"""Model selection rules, which choose a run's final weights from source-domain validation only."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypedDict, override

import torch
from torch import Tensor, nn

from redomain.engine.validation import ValidationResult


class Selection:
    """Base class of the selection rules. It selects the weights of the last step."""

    finished = False  # whether further training can no longer change the selection
    averages_weights = False

    def __init__(self) -> None:
        self.last_step = 0  # of the most recent validation

    def before_step(self, model: nn.Module, step: int) -> None:
        """Hook that runs on the host before the zero-based `step`."""

    def requires_validation(self, step: int) -> bool:
        """Return whether to validate after `step` steps, besides the regular validations."""
        return False

    def load_candidate(self, model: nn.Module, step: int) -> AbstractContextManager[None]:
        """Return a context in which `model` has the weights to validate after `step` steps."""
        return nullcontext()

    def after_step(self, model: nn.Module) -> None:
        """Hook that runs after each optimiser step. It may be captured in a CUDA graph."""

    def after_validation(self, model: nn.Module, step: int, result: ValidationResult) -> None:
        """Record the validation `result` of `model` at `step`."""
        self.last_step = step

    def apply(self, model: nn.Module) -> tuple[int, int]:
        """Load the selected weights into `model`, and return their first and last step."""
        return self.last_step, self.last_step

    def state_dict(self) -> dict[str, Any]:
        """Return the state, using only types that `torch.load(weights_only=True)` accepts."""
        return {"last_step": self.last_step}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        """Restore the result of `state_dict`, and move its tensors to `device`."""
        self.last_step = state["last_step"]


class BestValidation(Selection):
    """Selects the earliest step with the highest validation accuracy."""

    def __init__(self) -> None:
        super().__init__()
        self.best_accuracy = -1.0
        self.best_step = 0
        self.best_weights: dict[str, Tensor] = {}

    @override
    def after_validation(self, model: nn.Module, step: int, result: ValidationResult) -> None:
        super().after_validation(model, step, result)
        if result.accuracy > self.best_accuracy:
            self.best_accuracy, self.best_step = result.accuracy, step
            self.best_weights = copy_state(model)

    @override
    def apply(self, model: nn.Module) -> tuple[int, int]:
        model.load_state_dict(self.best_weights)
        return self.best_step, self.best_step

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "best_accuracy": self.best_accuracy,
            "best_step": self.best_step,
            "best_weights": self.best_weights,
        }

    @override
    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        super().load_state_dict(state, device)
        self.best_accuracy, self.best_step = state["best_accuracy"], state["best_step"]
        self.best_weights = move_state(state["best_weights"], device)


class Segment(TypedDict):
    """A range of consecutive steps. It is a dict so that `weights_only=True` can load it."""

    first_step: int
    last_step: int  # inclusive
    loss: float  # at the first validation in the range
    weight_sums: list[Tensor]  # each parameter, summed over the steps


class SWAD(Selection):
    """Averages the weights of every step in the loss valley (Cha et al., 2021).

    The valley is the range of steps in which the validation loss stays at or below a threshold.

    Args:
        threshold_ratio: The threshold, relative to the mean loss in the convergence window.
    """

    averages_weights = True
    CONVERGENCE_WINDOW = 3  # the valley starts when the oldest of this many losses is the lowest
    MAX_LOOKBACK = 3  # segments before that window that can join the valley
    OVERFIT_WINDOW = 6  # the valley ends when this many consecutive losses exceed the threshold

    def __init__(self, threshold_ratio: float) -> None:
        super().__init__()
        self.threshold_ratio = threshold_ratio
        self.threshold = 0.0
        self.valley: Segment | None = None
        self.pending_segments: list[Segment] = []
        self.running_sum: list[Tensor] = []  # of the parameters since the last validation

    @override
    @torch.no_grad()
    def after_step(self, model: nn.Module) -> None:
        weights: list[Tensor] = list(model.parameters())
        if not self.running_sum:
            self.running_sum = [torch.zeros_like(weight) for weight in weights]
        add_in_place(self.running_sum, weights)

    @override
    def after_validation(self, model: nn.Module, step: int, result: ValidationResult) -> None:
        self.pending_segments.append(
            Segment(
                first_step=self.last_step + 1,
                last_step=step,
                loss=result.loss,
                weight_sums=[total.clone() for total in self.running_sum],
            )
        )
        for total in self.running_sum:  # in place, because a captured step holds its address
            total.zero_()
        super().after_validation(model, step, result)
        if self.valley is None:
            self._detect_valley_start()
        if self.valley is not None:
            self._extend_valley(self.valley)

    @override
    @torch.no_grad()
    def apply(self, model: nn.Module) -> tuple[int, int]:
        segment = self.valley or self.pending_segments[-1]
        step_count = segment["last_step"] - segment["first_step"] + 1
        for weight, total in zip(model.parameters(), segment["weight_sums"], strict=True):
            weight.copy_(total / step_count)
        return segment["first_step"], segment["last_step"]

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "finished": self.finished,
            "threshold": self.threshold,
            "valley": self.valley,
            "pending_segments": self.pending_segments,
            "running_sum": self.running_sum,
        }

    @override
    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        super().load_state_dict(state, device)
        self.finished, self.threshold = state["finished"], state["threshold"]
        self.valley = _move_segment(state["valley"], device) if state["valley"] else None
        self.pending_segments = [
            _move_segment(segment, device) for segment in state["pending_segments"]
        ]
        self.running_sum = [total.to(device) for total in state["running_sum"]]

    def _detect_valley_start(self) -> None:
        losses = [segment["loss"] for segment in self.pending_segments]
        recent_losses = losses[-self.CONVERGENCE_WINDOW :]
        if len(recent_losses) < self.CONVERGENCE_WINDOW or recent_losses[0] > min(recent_losses):
            retained_count = self.CONVERGENCE_WINDOW + self.MAX_LOOKBACK - 1
            self.pending_segments = self.pending_segments[-retained_count:]
            return
        self.threshold = self.threshold_ratio * sum(recent_losses) / len(recent_losses)
        start = len(losses) - self.CONVERGENCE_WINDOW
        while start > 0 and losses[start - 1] <= self.threshold:
            start -= 1
        self.valley, *self.pending_segments = self.pending_segments[start:]

    def _extend_valley(self, valley: Segment) -> None:
        # A segment above the threshold is merged only if a later one is at or below it.
        while any(segment["loss"] <= self.threshold for segment in self.pending_segments):
            segment = self.pending_segments.pop(0)
            add_in_place(valley["weight_sums"], segment["weight_sums"])
            valley["last_step"] = segment["last_step"]
        self.finished = len(self.pending_segments) >= self.OVERFIT_WINDOW


def build_selection_rule(name: str, swad_threshold: float) -> Selection:
    """Return the rule `name`, which is `swad`, `best` or `last`."""
    return {"swad": SWAD(swad_threshold), "best": BestValidation(), "last": Selection()}[name]


def copy_state(model: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the parameters and persistent buffers of `model`."""
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def move_state(state: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Return `state` with its tensors on `device`."""
    return {name: tensor.to(device) for name, tensor in state.items()}


def _move_segment(segment: Segment, device: torch.device) -> Segment:
    return {**segment, "weight_sums": [total.to(device) for total in segment["weight_sums"]]}


def add_in_place(totals: list[Tensor], addends: list[Tensor]) -> None:
    """Add each of `addends` to the tensor at the same index of `totals`."""
    # torch has no public multi-tensor addition, and a loop would launch one kernel per tensor.
    torch._foreach_add_(totals, addends)
