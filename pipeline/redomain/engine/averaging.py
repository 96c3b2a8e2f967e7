"""Selection rules that belong to a method: ERM++'s running mean, and DiWA's mean of members."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

import torch
from torch import Tensor, nn

from redomain.engine.selection import BestValidation, add_in_place, copy_state, move_state
from redomain.engine.validation import ValidationResult


class RunningMean(BestValidation):
    """Validates the mean of the weights after `start_step` steps, and selects the best such mean.

    BatchNorm statistics are averaged too for validation, and re-estimated for the selected mean.
    """

    averages_weights = True

    def __init__(self, start_step: int) -> None:
        super().__init__()
        self.start_step = start_step
        self.sums: list[Tensor] = []
        self._tensors: list[Tensor] = []  # the model's, which are slow to collect in every step

    @override
    def before_step(self, model: nn.Module, step: int) -> None:
        if not self._tensors:
            state = model.state_dict().values()
            self._tensors = [tensor for tensor in state if tensor.is_floating_point()]
            self.sums = self.sums or [torch.zeros_like(tensor) for tensor in self._tensors]
        if step == self.start_step:
            for total in self.sums:  # in place, because a captured step holds its address
                total.zero_()

    @override
    def after_step(self, model: nn.Module) -> None:
        add_in_place(self.sums, self._tensors)

    @override
    @contextmanager
    def load_candidate(self, model: nn.Module, step: int) -> Iterator[None]:
        current_state = copy_state(model)
        if step > self.start_step:
            for tensor, total in zip(self._tensors, self.sums, strict=True):
                tensor.copy_(total / (step - self.start_step))
        yield
        model.load_state_dict(current_state)

    @override
    def after_validation(self, model: nn.Module, step: int, result: ValidationResult) -> None:
        if step > self.start_step:
            super().after_validation(model, step, result)

    @override
    def apply(self, model: nn.Module) -> tuple[int, int]:
        return self.start_step + 1, super().apply(model)[1]

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"sums": self.sums}

    @override
    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        super().load_state_dict(state, device)
        self.sums = [total.to(device) for total in state["sums"]]


class MemberMean(BestValidation):
    """Divides `step_count` steps among members, and averages each member's best weights."""

    averages_weights = True

    def __init__(self, member_count: int, step_count: int) -> None:
        super().__init__()
        self.member_count = min(member_count, step_count)
        self.boundaries = [
            index * step_count // self.member_count for index in range(self.member_count + 1)
        ]
        self.initial_state: dict[str, Tensor] = {}
        self.sums: dict[str, Tensor] = {}  # over the finished members

    def find_member_steps(self, step: int) -> range:
        """Return the zero-based steps of the member that trains at `step`."""
        index = bisect_right(self.boundaries, step)
        return range(self.boundaries[index - 1], self.boundaries[index])

    def start_member(self, model: nn.Module) -> None:
        """Reset `model` to the state that it had at the first call."""
        self.initial_state = self.initial_state or copy_state(model)
        model.load_state_dict(self.initial_state)

    @override
    def requires_validation(self, step: int) -> bool:
        return step in self.boundaries

    @override
    def after_validation(self, model: nn.Module, step: int, result: ValidationResult) -> None:
        super().after_validation(model, step, result)
        if step in self.boundaries:
            self.sums = {
                name: tensor + self.sums.get(name, 0) for name, tensor in self.best_weights.items()
            }
            self.best_accuracy = -1.0

    @override
    def apply(self, model: nn.Module) -> tuple[int, int]:
        finished_count = bisect_right(self.boundaries, self.last_step) - 1
        if not finished_count:  # stopped within the first member
            return super().apply(model)
        model.load_state_dict({name: total / finished_count for name, total in self.sums.items()})
        return 1, self.boundaries[finished_count]

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"initial_state": self.initial_state, "sums": self.sums}

    @override
    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        super().load_state_dict(state, device)
        self.initial_state = move_state(state["initial_state"], device)
        self.sums = move_state(state["sums"], device)
