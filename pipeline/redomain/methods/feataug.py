"""FVD's feature augmentation ablation (Eq. 5–6)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Task, weighted
from redomain.kinds import UnitInterval, Weight
from redomain.methods.memory_bank import BankObjective
from redomain.nn import masked_ops
from redomain.nn.functional import build_mlp, call_with_frozen_weights, reverse_gradient

_HIDDEN_WIDTH = 256
SEARCH_SPACE = {"weight": LogUniform(0.1, 10)}


class FeatAug(BankObjective, capturable=True):
    """Transfers feature variations to other classes' prototypes with a conditional GAN."""

    def __init__(
        self,
        task: Task,
        *,
        weight: Weight = 1.0,
        warm_up: UnitInterval = 0.125,
        new_share: UnitInterval = 1.0,
    ) -> None:
        super().__init__(task, warm_up, new_share)
        width = task.backbone.width
        self.weight = weight
        # Predicts a residual that is added to prototype + variation.
        self.generator = build_mlp(2 * width, _HIDDEN_WIDTH, width)
        # D(z, y) is the output at index y.
        self.discriminator = build_mlp(width, _HIDDEN_WIDTH, task.class_count)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        terms = {"classification": F.cross_entropy(self.classifier(features), batch.classes)}
        if not self.is_warmed_up:
            return terms
        variations = self.compute_variations(batch, features)
        classes = batch.classes[torch.randperm(len(features), device=features.device)]
        prototypes, is_transferred = self.bank.compute_prototypes(classes), classes != batch.classes
        inputs, base = torch.cat([prototypes, variations], 1), prototypes + variations

        # Eq. 5. The generator is frozen here, or this loss would train it to produce easy samples.
        augmented = base + call_with_frozen_weights(self.generator, inputs)
        sample_losses = F.cross_entropy(self.classifier(augmented), classes, reduction="none")
        generated = reverse_gradient(base.detach() + self.generator(inputs.detach()))
        real_logits = self.discriminator(features.detach()).gather(1, batch.classes[:, None])[:, 0]
        fake_logits = self.discriminator(generated).gather(1, classes[:, None])[:, 0]
        terms["adversarial"] = F.softplus(-real_logits).mean() + masked_ops.compute_masked_mean(
            is_transferred, F.softplus(fake_logits)
        )
        return terms | weighted(
            "augmented", self.weight, masked_ops.compute_masked_mean(is_transferred, sample_losses)
        )
