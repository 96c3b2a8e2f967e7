"""The training loop that all methods, labellers and devices share."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.artifacts.header_types import TrainingRecord
from redomain.batching.batches import TrainingSet
from redomain.batching.transfer import upload
from redomain.config.settings import Train
from redomain.engine.capture import CapturedUpdate
from redomain.engine.checkpoint import Checkpoint
from redomain.engine.objective import Objective
from redomain.engine.optimizers import build_optimizer
from redomain.engine.selection import copy_state, move_state
from redomain.engine.validation import ValidationResult, ValidationSet
from redomain.errors import RedomainError
from redomain.nn.backbones import BATCHNORM_TYPES
from redomain.nn.domain_batchnorm import DomainBatchNorm
from redomain.utils.progress import Progress, log_info, log_warning

_CPU = torch.device("cpu")
_MAX_BATCHNORM_BATCHES = 500  # as in SWAD's code; also limited to a tenth of the steps


class DivergenceError(RedomainError):
    """A loss or a weight was not finite after `step` steps."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class Trainer:
    """Trains `objective` on `data`, with validation, model selection and checkpoints.

    Args:
        name: Identifies the run in log and error messages.
        validation: The images by which the weights are selected. None disables validation.
        cuda_graphs: Whether to capture the step, given a GPU and a capturable objective.
    """

    def __init__(
        self,
        objective: Objective,
        data: TrainingSet,
        settings: Train,
        name: str,
        validation: ValidationSet | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        self.device = data.images.device
        self.objective = objective.to(self.device).train()
        self.data, self.settings, self.name, self.validation = data, settings, name, validation
        self.step, self.steps = 0, settings.steps
        if settings.epochs:
            self.steps = settings.epochs * max(1, len(data.classes) // data.sampler.batch_size)
        self.selection = objective.build_selection(settings, self.steps)
        self.history: list[dict[str, float]] = []
        self.snapshots: dict[int, dict[str, Tensor]] = {}  # by step, on the CPU
        self.idle_steps: Counter[str] = Counter()
        self.elapsed_seconds = 0.0
        # The loss terms of each step since the last validation. They stay on the device.
        self._pending_terms: dict[str, list[Tensor]] = {}
        self.is_capture_enabled = (
            cuda_graphs and self.device.type == "cuda" and objective.is_capturable
        )
        self.captured: CapturedUpdate | None = None
        self._captured_scalars: dict[str, Any] = {}
        self._weights = list(self.objective.parameters())
        self._lr_factor: float | None = None  # that the optimiser's rates were last set with
        self.reset_optimizer()

    def fit(
        self, checkpoint: Checkpoint, progress_callback: Callable[[int, str], None] | None = None
    ) -> TrainingRecord:
        """Train to completion, then load the selected weights into the objective.

        The global random generators are left in the state that they had before the call.

        Args:
            checkpoint: Saved periodically. Training resumes from its `trainer` section, if any.
            progress_callback: Receives the step and a status text after each step, instead of
                the default progress log. For a run that is one phase of a longer job.

        Returns:
            The step count, selected step range, duration, idle step counts and history.

        Raises:
            DivergenceError: A loss or a weight is not finite.
        """
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            return self._fit(checkpoint, progress_callback)

    def _fit(
        self, checkpoint: Checkpoint, progress_callback: Callable[[int, str], None] | None
    ) -> TrainingRecord:
        if "trainer" in checkpoint.sections:
            self.load_state_dict(checkpoint.sections.pop("trainer"))
            log_info(f"{self.name}: resuming from step {self.step:,}")
        progress_callback = progress_callback or Progress(self.name, self.steps, "steps").update
        validation_interval = max(1, round(self.settings.validate_every * self.steps))
        start_time = time.monotonic() - self.elapsed_seconds

        while self.step < self.steps and not self.selection.finished:
            self.take_step()
            # Reported after the step, because the first step may include setup.
            progress_callback(self.step, self._format_latest_accuracy())
            is_scheduled = self.step % validation_interval == 0 or self.step == self.steps
            if is_scheduled or self.selection.requires_validation(self.step):
                self._run_validation()
            if checkpoint.is_due():
                self.elapsed_seconds = time.monotonic() - start_time
                checkpoint.save(trainer=self.state_dict())

        selected_steps = self.selection.apply(self.objective)
        if self.selection.averages_weights:
            self._reestimate_batchnorm()
        self._check_finite(sum(weight.sum().item() for weight in self.objective.parameters()))
        self.objective.after_selection(self)
        for term, count in self.idle_steps.items():
            log_warning(
                f"{self.name}: the {term} term found no pairs in {count:,} of {self.step:,} steps"
            )
        return {
            "steps": self.step,
            "selected_steps": selected_steps,
            "train_seconds": round(time.monotonic() - start_time, 1),
            "idle_steps": dict(self.idle_steps),
            "history": self.history,
        }

    def take_step(self) -> None:
        """Run one training step, without synchronising with the device."""
        # Per-step seeding gives a resumed run the same random numbers as an uninterrupted one.
        entropy = np.random.SeedSequence([self.data.sampler.seed, self.step])
        seed = int(entropy.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every device backend
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        self.objective.before_step(self)
        self.selection.before_step(self.objective, self.step)
        self._set_learning_rates()

        batch = self.data.draw_batch(self.step)
        inputs = [upload(array, self.device) for array in batch.arrays]
        update = partial(self._update, batch.spans)
        terms = (
            self._get_captured_update()(update, inputs)
            if self.is_capture_enabled
            else update(*inputs)
        )

        self.step += 1
        for name, term in terms.items():
            self._pending_terms.setdefault(name, []).append(term)

    def state_dict(self) -> dict[str, Any]:
        """Return the state needed to resume training. Its tensors are references, not copies."""
        tensors = self._get_named_tensors()
        return {
            "tensors": {name: tensor.detach() for name, tensor in tensors.items()},
            "optimizer": self.optimizer.state_dict()["state"],
            "selection": self.selection.state_dict(),
            "step": self.step,
            "elapsed_seconds": self.elapsed_seconds,
            "history": self.history,
            "snapshots": self.snapshots,
            "idle_steps": dict(self.idle_steps),
            "pending_terms": self._pending_terms,
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, which may come from another device.

        Call it before the first step: it replaces tensors whose addresses a captured step holds.
        """
        # The parameter groups are not restored, because their options depend on the device.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        for name, tensor in self._get_named_tensors().items():
            tensor.copy_(state["tensors"][name])
        self.selection.load_state_dict(state["selection"], self.device)
        self.step = state["step"]
        self.elapsed_seconds = state["elapsed_seconds"]
        self.history, self.snapshots = state["history"], state["snapshots"]
        self.idle_steps = Counter(state["idle_steps"])
        self._pending_terms = {
            name: [value.to(self.device) for value in values]
            for name, values in state["pending_terms"].items()
        }

    def _update(self, spans: tuple[slice, ...], *inputs: Tensor) -> dict[str, Tensor]:
        """Run a step's device work: augmentation, losses, backward, optimiser and averaging."""
        batch, objective = self.data.build_batch(spans, *inputs), self.objective
        with ExitStack() as stack:
            if self.settings.dropout:
                stack.enter_context(objective.backbone.register_forward_hook(self._apply_dropout))
            if self.settings.batchnorm_per_domain:
                objective.domain_sizes = [span.stop - span.start for span in spans]
                stack.enter_context(DomainBatchNorm(lambda: objective.domain_sizes))
            terms = objective.update_weights(batch, self.optimizer)
        for weight in self._weights:
            weight.grad = None
        self.selection.after_step(objective)
        return {name: term.detach() for name, term in terms.items()}

    def _apply_dropout(self, backbone: nn.Module, _inputs: Any, features: Tensor) -> Tensor:
        return F.dropout(features, self.settings.dropout, backbone.training)

    def _get_captured_update(self) -> CapturedUpdate:
        """Return the captured step, or a new one if the objective's scalar attributes changed.

        A CUDA graph holds those attributes as constants.
        """
        attributes = vars(self.objective).items()
        scalars = {
            name: value for name, value in attributes if isinstance(value, int | float | str)
        }
        if self.captured is None or scalars != self._captured_scalars:
            self.captured, self._captured_scalars = CapturedUpdate(), scalars
        return self.captured

    def _set_learning_rates(self) -> None:
        factor = self.objective.compute_lr_factor(self)
        if factor != self._lr_factor:
            self._lr_factor = factor
            for group in self.optimizer.param_groups:
                group["lr"].fill_(group["initial_lr"] * factor)

    def reset_optimizer(self) -> None:
        """Build a new optimiser from the objective's parameter groups, and discard any graph."""
        self.optimizer = build_optimizer(
            self.objective, self.settings, self.device, self.is_capture_enabled
        )
        self.captured, self._lr_factor = None, None

    def _run_validation(self) -> None:
        """Record the pending loss terms, validate, and pass the result to the selection rule."""
        entry: dict[str, float] = {"step": self.step}
        for name, values in self._pending_terms.items():
            stacked = torch.stack(values).cpu()
            entry[name] = stacked.mean().item()
            if name != "classification":  # a classification loss of 0 is a perfect fit, not idle
                self.idle_steps += Counter({name: int((stacked == 0).sum())})
        self._pending_terms = {}
        with self.selection.load_candidate(self.objective, self.step):
            result = ValidationResult(0.0, 0.0)
            if self.validation:
                result = self.validation(self.objective)
                entry |= {"val_loss": result.loss, "val_accuracy": result.accuracy}
            self._check_finite(sum(entry.values()))
            self.history.append(entry)
            if self.settings.keep_snapshots:
                self.snapshots[self.step] = move_state(copy_state(self.objective), _CPU)
            self.selection.after_validation(self.objective, self.step, result)

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise DivergenceError(
                f"{self.name} diverged by step {self.step:,}. "
                f"Lower its learning rate ({self.settings.lr:g}) or the weight of its penalty.",
                self.step,
            )

    def _format_latest_accuracy(self) -> str:
        accuracy = self.history[-1].get("val_accuracy") if self.history else None
        return "" if accuracy is None else f"validation {accuracy:.1f}%"

    @torch.no_grad()
    def _reestimate_batchnorm(self) -> None:
        """Recompute BatchNorm statistics, since those from training do not fit averaged weights."""
        # torch's update_bn would also reset the frozen layers.
        norms = [
            module
            for module in self.objective.modules()
            if isinstance(module, BATCHNORM_TYPES) and module.training
        ]
        momenta = [norm.momentum for norm in norms]
        batch_count = min(_MAX_BATCHNORM_BATCHES, 1 + self.steps // 10) if norms else 0
        batches = (self.data.load_batch(self.steps + index) for index in range(batch_count))
        inputs = (
            batch.images[span]
            for batch in batches
            for span in (batch.spans if self.settings.batchnorm_per_domain else [slice(None)])
        )
        for pass_count, images in enumerate(inputs, 1):
            for norm in norms:
                norm.momentum = 1 / pass_count  # cumulative average over the passes
            self.objective(images)
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum

    def _get_named_tensors(self) -> dict[str, Tensor]:
        """Return the parameters and buffers, including the non-persistent buffers."""
        return dict(self.objective.named_parameters()) | dict(self.objective.named_buffers())
