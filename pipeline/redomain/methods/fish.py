"""Gradient matching for domain generalization (Shi et al., 2022), as in DomainBed."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from redomain.batching.batches import Batch
from redomain.config.distributions import Choice
from redomain.engine.objective import Task
from redomain.kinds import PositiveFloat
from redomain.methods.erm import ERM

SEARCH_SPACE = {"meta_lr": Choice(0.05, 0.1, 0.5)}


class Fish(ERM):
    """Takes one optimiser step per domain, then keeps the fraction `meta_lr` of the change."""

    def __init__(self, task: Task, *, meta_lr: PositiveFloat = 0.5) -> None:
        super().__init__(task)
        self.meta_lr = meta_lr

    def update_weights(self, batch: Batch, optimizer: Optimizer) -> dict[str, Tensor]:
        tensors = [item for item in self.state_dict().values() if item.is_floating_point()]
        initial_tensors, domain_losses = [tensor.clone() for tensor in tensors], []
        for span in batch.spans:
            optimizer.zero_grad()
            loss = F.cross_entropy(self(batch.images[span]), batch.classes[span])
            loss.backward()
            optimizer.step()
            domain_losses.append(loss.detach())
        # θ ← θ + ε·(θ̃ − θ). A loop would launch one kernel per tensor.
        torch._foreach_lerp_(tensors, initial_tensors, 1 - self.meta_lr)
        return {"classification": torch.stack(domain_losses).mean()}
