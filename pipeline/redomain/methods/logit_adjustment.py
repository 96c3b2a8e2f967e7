"""Logit adjustment (Menon et al., 2021), with each domain's own class prior (Liu et al., 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import Uniform
from redomain.engine.objective import Objective, Task, TrainingRun
from redomain.kinds import Weight
from redomain.methods.common import count_training_groups
from redomain.nn.logistic_regression import compute_log_priors

DISCOVERS_WITH = "shortcut"  # `style` subtracts the class means, and a shortcut with them
SEARCH_SPACE = {"temperature": Uniform(0.5, 1.5)}


class LogitAdjustment(Objective, capturable=True):
    """Trains on `logits + temperature · log p(class | domain)`, and predicts from the logits.

    The prior explains what the domain says about the class, so the network need not learn it.
    """

    offsets: Tensor

    def __init__(self, task: Task, *, temperature: Weight = 1.0) -> None:
        super().__init__(task)
        self.temperature = temperature
        shape = (task.domain_count, task.class_count)
        self.register_buffer("offsets", torch.zeros(shape), persistent=False)

    def before_step(self, run: TrainingRun) -> None:
        if run.step == 0:
            self.offsets.copy_(
                self.temperature * compute_log_priors(count_training_groups(self, run))
            )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        logits = self(batch.images) + self.offsets[batch.domains]
        return {"classification": F.cross_entropy(logits, batch.classes)}
