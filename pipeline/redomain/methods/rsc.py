"""Representation self-challenging (Huang et al., 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import Uniform
from redomain.engine.objective import Objective, Task
from redomain.kinds import UnitInterval

COMPARES_DOMAINS = False
SEARCH_SPACE = {"feature_share": Uniform(0, 0.5), "image_share": Uniform(0, 0.5)}


class RSC(Objective, capturable=True):
    """Masks the features with the largest gradients, in the images that depend most on them."""

    def __init__(
        self,
        task: Task,
        *,
        feature_share: UnitInterval = 0.3333,
        image_share: UnitInterval = 0.3333,
    ) -> None:
        super().__init__(task)
        self.feature_share, self.image_share = feature_share, image_share

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        with torch.no_grad():
            # Gradient of each image's true-class logit with respect to its features.
            gradients = self.classifier.weight[batch.classes]
            keep_mask = gradients < gradients.quantile(1 - self.feature_share, 1, keepdim=True)
            confidence, masked_confidence = (
                self.classifier(inputs).softmax(1).gather(1, batch.classes[:, None])
                for inputs in (features, features * keep_mask)
            )
            confidence_drop = confidence - masked_confidence
            keep_mask |= confidence_drop < confidence_drop.quantile(1 - self.image_share)
        return {
            "classification": F.cross_entropy(self.classifier(features * keep_mask), batch.classes)
        }
