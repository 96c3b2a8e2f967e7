"""First-order meta-learning for domain generalization (Li et al., 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.config.settings import Train
from redomain.engine.objective import Objective, Task, TrainingRun, weighted
from redomain.kinds import Weight
from redomain.methods.common import draw_domain_pairs

SEARCH_SPACE = {"weight": LogUniform(0.1, 10)}


class MLDG(Objective):
    """Minimises the loss on one domain, and on another after a gradient step on the first."""

    def __init__(self, task: Task, *, weight: Weight = 1.0) -> None:
        super().__init__(task)
        self.weight, self.train_settings = weight, Train()

    def before_step(self, run: TrainingRun) -> None:
        self.train_settings = run.settings

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        weights = dict(self.named_parameters())
        backbone_weights = set(self.backbone.parameters())
        train_losses, test_losses = [], []
        for train_span, test_span in draw_domain_pairs(batch):
            loss = F.cross_entropy(self(batch.images[train_span]), batch.classes[train_span])
            gradient_values = torch.autograd.grad(
                loss, list(weights.values()), materialize_grads=True
            )
            gradients = dict(zip(weights, gradient_values, strict=True))
            # The same value and gradient as `loss`, without a second backward pass.
            surrogate = torch.stack(
                [(weights[name] * gradient).sum() for name, gradient in gradients.items()]
            ).sum()
            train_losses.append(loss.detach() + (surrogate - surrogate.detach()))
            adapted_weights = {
                name: weights[name]
                - self._compute_update(weights[name], gradient, weights[name] in backbone_weights)
                for name, gradient in gradients.items()
            }
            logits = torch.func.functional_call(self, adapted_weights, (batch.images[test_span],))
            test_losses.append(F.cross_entropy(logits, batch.classes[test_span]))
        return {
            "classification": torch.stack(train_losses).mean(),
            **weighted("meta", self.weight, torch.stack(test_losses).mean()),
        }

    @torch.no_grad()
    def _compute_update(self, weight: Tensor, gradient: Tensor, is_backbone: bool) -> Tensor:
        """Return what a newly initialised optimiser would subtract from `weight`."""
        settings = self.train_settings
        is_decoupled = settings.optimizer == "adamw"
        update = gradient.add(weight, alpha=0 if is_decoupled else settings.weight_decay)
        if settings.optimizer != "sgd":
            update /= update.abs().add_(1e-8)
        if is_decoupled:
            update.add_(weight, alpha=settings.weight_decay)
        return update.mul_(settings.lr * (1 if is_backbone else settings.head_lr_factor))
