"""The contrastive adversarial domain bottleneck (Ruan et al., 2022), as in DomainBed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import Choice
from redomain.engine.objective import Objective, Task, weighted
from redomain.kinds import PositiveFloat, Weight
from redomain.nn import masked_ops

_BASE_TEMPERATURE = 0.07
SEARCH_SPACE = {
    "weight": Choice(1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0, 100.0),
    "temperature": Choice(0.05, 0.1),
}


class CAD(Objective, capturable=True):
    """Maximises the probability that an image's nearest neighbours are in other domains."""

    needs_class_pairs = True

    def __init__(
        self,
        task: Task,
        *,
        weight: Weight = 0.1,
        temperature: PositiveFloat = 0.1,
        normalise: bool = True,
    ) -> None:
        super().__init__(task)
        self.weight, self.temperature, self.normalise = weight, temperature, normalise

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        is_self = torch.eye(len(features), dtype=torch.bool, device=features.device)
        is_other_domain = ~masked_ops.build_equality_mask(batch.domains)
        # Without normalisation this term dominates the loss and the features collapse.
        embeddings = (F.normalize(features) if self.normalise else features).double()
        similarity = embeddings @ embeddings.T / self.temperature
        # Finite, since -inf gives NaN gradients in a fully masked row.
        mask_value = torch.finfo(similarity.dtype).min
        log_probabilities = similarity.masked_fill(is_self, mask_value).log_softmax(1)
        log_other_domain = log_probabilities.masked_fill(~is_other_domain, mask_value).logsumexp(1)
        is_valid = is_other_domain.any(1) & (
            masked_ops.build_equality_mask(batch.classes) & ~is_self
        ).any(1)
        bottleneck = (
            -self.temperature
            / _BASE_TEMPERATURE
            * masked_ops.compute_masked_mean(is_valid, log_other_domain)
        )
        return {
            "classification": F.cross_entropy(self.classifier(features), batch.classes),
            **weighted("bottleneck", self.weight, bottleneck.float()),
        }
