"""Empirical risk minimisation (HTCL's Eq. 1)."""

import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.engine.objective import Objective

COMPARES_DOMAINS = False


class ERM(Objective, capturable=True):
    """Minimises cross-entropy, ignoring domains."""

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return {"classification": F.cross_entropy(self(batch.images), batch.classes)}
