"""Feature variation decorrelation (Liu et al., 2021)."""

import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Task, weighted
from redomain.kinds import UnitInterval, Weight
from redomain.methods.memory_bank import BankObjective
from redomain.nn.functional import compute_mean_entropy

SEARCH_SPACE = {"weight": LogUniform(0.01, 1)}


class FVD(BankObjective, capturable=True):
    """Makes a feature's offset from its class prototype uninformative about the class."""

    def __init__(
        self,
        task: Task,
        *,
        weight: Weight = 0.1,
        warm_up: UnitInterval = 0.125,
        new_share: UnitInterval = 1.0,
    ) -> None:
        super().__init__(task, warm_up, new_share)
        self.weight = weight

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the terms of Eq. 9."""
        features = self.backbone(batch.images)
        terms = {"classification": F.cross_entropy(self.classifier(features), batch.classes)}
        if self.is_warmed_up:
            variations = self.compute_variations(batch, features)
            prediction_entropy = compute_mean_entropy(self.classifier(variations))  # Eq. 8
            terms |= weighted("decorrelation", self.weight, -prediction_entropy)
        return terms
