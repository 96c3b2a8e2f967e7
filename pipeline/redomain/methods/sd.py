"""Spectral decoupling (Pezeshki et al., 2021)."""

import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Objective, Task, weighted
from redomain.kinds import Weight

COMPARES_DOMAINS = False
SEARCH_SPACE = {"weight": LogUniform(1e-5, 0.1)}


class SD(Objective, capturable=True):
    """Penalises the squared logits."""

    def __init__(self, task: Task, *, weight: Weight = 0.1) -> None:
        super().__init__(task)
        self.weight = weight

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        logits = self(batch.images)
        return {
            "classification": F.cross_entropy(logits, batch.classes),
            **weighted("decoupling", self.weight, logits.square().mean()),  # Eq. 25
        }
