"""Diverse weight averaging (Rame et al., 2022), with uniform weights and a fitted head."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.settings import Train
from redomain.engine.averaging import MemberMean
from redomain.engine.lr_schedule import compute_schedule_factor
from redomain.engine.objective import Task, TrainingRun
from redomain.engine.selection import Selection
from redomain.errors import RedomainError
from redomain.kinds import NonNegativeInt, PositiveFloat, PositiveInt, UnitInterval, Weight
from redomain.methods.recommended import Recommended

COMPARES_DOMAINS = False
PROTOCOL_NOTE = (
    "It divides the steps among several members with their own weight decay, and averages each "
    "member's best weights instead of following train.selection."
)


class DiWA(Recommended, capturable=True):
    """Trains `member_count` networks in turn from one initialisation, and averages their weights.

    The members share the run's steps equally. Each draws its own batches, and one value of each
    of `lr_factors`, `weight_decays` and `dropouts`.

    Args:
        head_images: Approximate number of images to fit the shared head on.
    """

    def __init__(
        self,
        task: Task,
        *,
        member_count: PositiveInt = 5,
        head_images: NonNegativeInt = 1000,
        lr_factors: tuple[PositiveFloat, ...] = (0.2, 0.6, 1.0),
        weight_decays: tuple[Weight, ...] = (1e-4, 1e-6),
        dropouts: tuple[UnitInterval, ...] = (0.0, 0.1, 0.5),
    ) -> None:
        super().__init__(task, head_images=head_images, enlarge=1.0, temperature=0.0)
        self.choices = {
            "lr_factors": lr_factors,
            "weight_decays": weight_decays,
            "dropouts": dropouts,
        }
        for name, values in self.choices.items():
            if not values:
                raise RedomainError(
                    f"Setting stage2.diwa.{name} is empty. List at least one value."
                )
        self.member_count, self.member_steps = member_count, range(0)
        self.member_lr_factor, self.weight_decay, self.dropout = 1.0, 0.0, 0.0

    def build_selection(self, settings: Train, step_count: int) -> Selection:
        self.members = MemberMean(self.member_count, step_count)
        return self.members

    def before_step(self, run: TrainingRun) -> None:
        super().before_step(run)
        if run.step not in self.member_steps:  # also in the first step after resuming
            self.member_steps = self.members.find_member_steps(run.step)
            rng = np.random.default_rng([run.data.sampler.seed, self.member_steps.start, 0, 3])
            self.member_lr_factor, self.weight_decay, self.dropout = (
                float(rng.choice(values)) for values in self.choices.values()
            )
        if run.step == self.member_steps.start:
            self.members.start_member(self)
            run.reset_optimizer()
        for group in run.optimizer.param_groups:
            group["weight_decay"] = self.weight_decay

    def compute_lr_factor(self, run: TrainingRun) -> float:
        step, step_count = run.step - self.member_steps.start, len(self.member_steps)
        return self.member_lr_factor * compute_schedule_factor(run.settings, step, step_count)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = F.dropout(self.backbone(batch.images), self.dropout, self.training)
        return {"classification": F.cross_entropy(self.classifier(features), batch.classes)}
