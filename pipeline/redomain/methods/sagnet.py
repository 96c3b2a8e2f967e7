"""Style-agnostic networks (Nam et al., 2021), on pooled features as in DomainBed."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Objective, Task, weighted
from redomain.kinds import Weight
from redomain.nn.functional import call_with_frozen_weights

COMPARES_DOMAINS = False
SEARCH_SPACE = {"weight": LogUniform(0.01, 10)}


class SagNet(Objective, capturable=True):
    """Classifies style-randomised features, and makes style uninformative about the class.

    A feature vector's style is its mean and variance. Its content is the standardised vector.
    """

    def __init__(self, task: Task, *, weight: Weight = 0.1) -> None:
        super().__init__(task)
        self.weight = weight
        self.style_classifier = nn.Linear(task.backbone.width, task.class_count)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        variance, mean = torch.var_mean(features, 1, keepdim=True)
        content = (features - mean) / (variance + 1e-5).sqrt()
        ratio = torch.rand_like(mean)
        permutation = torch.randperm(len(mean), device=mean.device)

        mixed_variance = variance[permutation].lerp(variance, ratio)
        restyled = content * (mixed_variance + 1e-5).sqrt() + mean[permutation].lerp(mean, ratio)
        style_only = content[permutation].detach() * (variance + 1e-5).sqrt() + mean
        uniform_cross_entropy = (
            -call_with_frozen_weights(self.style_classifier, style_only).log_softmax(1).mean()
        )
        return {
            "classification": F.cross_entropy(self.classifier(restyled), batch.classes),
            "style": F.cross_entropy(self.style_classifier(style_only.detach()), batch.classes),
            **weighted("adversarial", self.weight, uniform_cross_entropy),
        }
