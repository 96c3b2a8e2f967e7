"""Sharpness-aware gradient matching (Wang et al., 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from redomain.batching.batches import Batch
from redomain.config.distributions import Choice
from redomain.engine.objective import Task
from redomain.kinds import Weight
from redomain.methods.erm import ERM
from redomain.nn.backbones import BATCHNORM_TYPES

COMPARES_DOMAINS = False
SEARCH_SPACE = {"alpha": Choice(5e-4, 1e-3)}


class SAGM(ERM, capturable=True):
    """Averages the gradient g at the weights w with the gradient at w + (ρ/‖g‖ − α)·g.

    Args:
        radius: ρ, the length of the step towards higher loss.
        alpha: α, the step size of the descent that follows it.
    """

    def __init__(self, task: Task, *, radius: Weight = 0.05, alpha: Weight = 1e-3) -> None:
        super().__init__(task)
        self.radius, self.alpha = radius, alpha

    def update_weights(self, batch: Batch, optimizer: Optimizer) -> dict[str, Tensor]:
        # Each loss is halved, so that the accumulated gradient is the mean of the two.
        loss = self.losses(batch)["classification"]
        (loss / 2).backward()
        weights = {name: item for name, item in self.named_parameters() if item.grad is not None}
        half_gradients = [item.grad for item in weights.values() if item.grad is not None]
        norm = 2 * nn.utils.get_total_norm(half_gradients)
        scale = 2 * (self.radius / (norm + 1e-12) - self.alpha)
        offsets = torch._foreach_mul(half_gradients, scale)
        perturbed = dict(
            zip(weights, torch._foreach_add(list(weights.values()), offsets), strict=True)
        )
        # The second pass updates copies of BatchNorm's statistics, which are discarded.
        for prefix, module in self.named_modules():
            if isinstance(module, BATCHNORM_TYPES) and module.training:
                perturbed |= {name: item.clone() for name, item in module.named_buffers(prefix)}
        logits = torch.func.functional_call(self, perturbed, (batch.images,))
        perturbed_loss = F.cross_entropy(logits, batch.classes)
        (perturbed_loss / 2).backward()
        optimizer.step()
        return {"classification": loss, "perturbed": perturbed_loss}
