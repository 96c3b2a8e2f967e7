"""The trainable part of a frozen backbone."""

import torch
from torch import Tensor, nn

_RANK = 64
_FEATURE_NORM = 10.0  # the root-mean-square norm of the standardised features


class Adapter(nn.Module):
    """Standardises frozen features, and adds a trainable low-rank linear map of them.

    It takes the place of an objective's backbone. It starts as the identity and stays affine, so
    that an export can fold it into the classifier.
    """

    is_pretrained = True
    centre: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        self.down = nn.Linear(width, _RANK, bias=False)
        self.up = nn.Linear(_RANK, width, bias=False)
        nn.init.zeros_(self.up.weight)

    @torch.no_grad()
    def fit_standardisation(self, features: Tensor) -> None:
        """Estimate the centre and scale from the [image, feature] training `features`."""
        variance, mean = torch.var_mean(features, 0, correction=0)
        self.centre.copy_(mean)
        self.scale.copy_(_FEATURE_NORM / variance.sum().sqrt().clamp_min(1e-6))

    @torch.no_grad()
    def fold_into(self, classifier: nn.Linear) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of one linear layer that equals `classifier(self(x))`."""
        weight = classifier.weight + classifier.weight @ self.up.weight @ self.down.weight
        return weight * self.scale, classifier.bias - weight @ self.centre * self.scale

    def forward(self, features: Tensor) -> Tensor:
        features = (features - self.centre) * self.scale
        return features + self.up(self.down(features))
