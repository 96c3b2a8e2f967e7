"""ERM++ (Teterwak et al., 2023), with DomainBed's warm start and weight averaging."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.config.settings import Train
from redomain.engine.averaging import RunningMean
from redomain.engine.objective import Objective, Task, TrainingRun
from redomain.engine.selection import Selection
from redomain.kinds import PositiveFloat, UnitInterval

COMPARES_DOMAINS = False
PROTOCOL_NOTE = (
    "It ignores train.selection, and keeps the running mean of the weights with the best "
    "validation accuracy."
)
SEARCH_SPACE = {"warm_up_lr_factor": LogUniform(0.2, 6.3)}


class ERMPlusPlus(Objective, capturable=True):
    """Trains the head alone, then the whole network, and keeps a running mean of the weights.

    Args:
        warm_up: The fraction of the run in which only the head trains.
        warm_up_lr_factor: Multiplies the learning rate during `warm_up`.
        average_from: The fraction of the run at which the running mean starts.
    """

    def __init__(
        self,
        task: Task,
        *,
        warm_up: UnitInterval = 0.1,
        warm_up_lr_factor: PositiveFloat = 1.0,
        average_from: UnitInterval = 0.12,
    ) -> None:
        super().__init__(task)
        self.warm_up, self.warm_up_lr_factor = warm_up, warm_up_lr_factor
        self.average_from, self.is_warmed_up = average_from, False

    def build_selection(self, settings: Train, step_count: int) -> Selection:
        return RunningMean(min(int(self.average_from * step_count), step_count - 1))

    def before_step(self, run: TrainingRun) -> None:
        warm_up_steps = int(self.warm_up * run.steps)
        self.is_warmed_up = run.step >= warm_up_steps
        if run.step == warm_up_steps:
            run.reset_optimizer()

    def compute_lr_factor(self, run: TrainingRun) -> float:
        return super().compute_lr_factor(run) * (1 if self.is_warmed_up else self.warm_up_lr_factor)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        with torch.set_grad_enabled(self.is_warmed_up):
            features = self.backbone(batch.images)
        return {"classification": F.cross_entropy(self.classifier(features), batch.classes)}
