"""Base classes and helpers that several methods share."""

from itertools import pairwise

import torch

from redomain.batching.batches import Batch
from redomain.engine.objective import Objective, Task, TrainingRun
from redomain.nn.logistic_regression import count_groups


def draw_domain_pairs(batch: Batch) -> list[tuple[slice, slice]]:
    """Pair each domain's slice of `batch` with the next in a random cycle, drawn on the CPU."""
    cycle = [batch.spans[index] for index in torch.randperm(len(batch.spans)).tolist()]
    return list(pairwise([*cycle, cycle[0]]))


class AnnealedObjective(Objective):
    """Base class for objectives whose penalty weight follows a step schedule.

    The weight is `min(1, weight)` for the first `jump_at` fraction of the steps, then `weight`.
    The optimiser is reset at that step, because Adam's moment estimates become stale.
    """

    def __init__(self, task: Task, weight: float, jump_at: float) -> None:
        super().__init__(task)
        self.final_weight, self.jump_at, self.weight = weight, jump_at, min(1.0, weight)
        self.is_warmed_up = False

    def before_step(self, run: TrainingRun) -> None:
        jump_step = int(self.jump_at * run.steps)
        self.is_warmed_up = run.step >= jump_step
        if self.is_warmed_up:
            self.weight = self.final_weight
        if run.step == jump_step:
            run.reset_optimizer()


def count_training_groups(objective: Objective, run: TrainingRun) -> torch.Tensor:
    """Return the [domain, class] numbers of training images, on the CPU."""
    classes, domains = torch.tensor(run.data.classes), torch.tensor(run.data.domains)
    return count_groups(classes, domains, objective.task.class_count, objective.task.domain_count)
