"""FVD's disentanglement ablation, based on DADA (Peng et al., 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Objective, Task, weighted
from redomain.kinds import Weight
from redomain.nn.functional import (
    build_mlp,
    call_with_frozen_weights,
    compute_mean_entropy,
    reverse_gradient,
)

_HIDDEN_WIDTH = 512
SEARCH_SPACE = {"weight": LogUniform(0.01, 1), "information_weight": LogUniform(1e-3, 0.1)}


class DisETG(Objective, capturable=True):
    """Disentangles features into invariant, domain-specific and class-irrelevant components.

    Only the invariant component is used for prediction.
    """

    def __init__(
        self, task: Task, *, weight: Weight = 0.1, information_weight: Weight = 0.01
    ) -> None:
        super().__init__(task)
        width = task.backbone.width
        self.weight, self.information_weight = weight, information_weight
        # LayerNorm stops an encoder from raising the adversarial losses by scaling its output.
        self.invariant, self.specific, self.irrelevant = (
            build_mlp(width, _HIDDEN_WIDTH, _HIDDEN_WIDTH).append(
                nn.LayerNorm(_HIDDEN_WIDTH, elementwise_affine=False)
            )
            for _ in range(3)
        )
        self.classifier = nn.Linear(_HIDDEN_WIDTH, task.class_count)
        self.discriminator = build_mlp(_HIDDEN_WIDTH, _HIDDEN_WIDTH, task.domain_count)
        self.critics = nn.ModuleList(
            build_mlp(2 * _HIDDEN_WIDTH, _HIDDEN_WIDTH, 1) for _ in range(2)
        )
        self.decoder = nn.Linear(3 * _HIDDEN_WIDTH, width)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.invariant(self.backbone(images)))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        components = [
            encoder(features) for encoder in (self.invariant, self.specific, self.irrelevant)
        ]
        invariant, specific, irrelevant = components
        # The domain should be predictable from `specific`, but not from `invariant`.
        domain_logits = self.discriminator(torch.cat([specific, reverse_gradient(invariant)]))
        information = self._estimate_mutual_information(self.critics[0], invariant, specific)
        information = information + self._estimate_mutual_information(
            self.critics[1], invariant, irrelevant
        )
        auxiliary_terms = {
            "domain": F.cross_entropy(domain_logits, batch.domains.repeat(2)),
            "confusion": -compute_mean_entropy(
                call_with_frozen_weights(self.classifier, irrelevant)
            ),
            "reconstruction": F.mse_loss(self.decoder(torch.cat(components, 1)), features.detach()),
        }
        terms = {"classification": F.cross_entropy(self.classifier(invariant), batch.classes)}
        for name, term in auxiliary_terms.items():
            terms |= weighted(name, self.weight, term)
        return terms | weighted("information", self.information_weight, -information)

    def _estimate_mutual_information(
        self, critic: nn.Module, first: Tensor, second: Tensor
    ) -> Tensor:
        """Return the MINE lower bound, which `critic` maximises and the encoders minimise."""
        first, second = reverse_gradient(first), reverse_gradient(second)
        shuffled = second[torch.randperm(len(second), device=second.device)]
        joint, marginal = (
            critic(torch.cat([first, paired], 1)).tanh() for paired in (second, shuffled)
        )
        return joint.mean() - marginal.exp().mean().log()
