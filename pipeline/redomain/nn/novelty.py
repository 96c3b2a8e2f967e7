"""A nearest-neighbour score of how far an embedding is from the training data."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NEIGHBOUR_RANK = 5
_MAX_DIRECTION_COUNT = 128


class NoveltyScorer(nn.Module):
    """The cosine distance to the fifth-nearest reference (Sun et al., 2022), after whitening.

    Whitening shrinks the directions in which the training images of one class vary, so that a new
    background or pose counts for less than a new object.

    Args:
        directions: [direction, feature], orthogonal and scaled for `whiten_embeddings`.
        reference: [image, feature], whitened embeddings of training images.
    """

    directions: Tensor
    reference: Tensor

    def __init__(self, directions: Tensor, reference: Tensor) -> None:
        super().__init__()
        self.register_buffer("directions", directions.float())
        self.register_buffer("reference", F.normalize(reference.float()))
        self.neighbour_rank = min(NEIGHBOUR_RANK, len(reference))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return a score from 0 to 2 for each row of `embeddings`."""
        similarities = whiten_embeddings(embeddings, self.directions) @ self.reference.T
        return (1 - similarities.topk(self.neighbour_rank).values[:, -1]).clamp_min(0)


def whiten_embeddings(embeddings: Tensor, directions: Tensor) -> Tensor:
    """Shrink `embeddings` along `directions`, and scale them to unit length."""
    return F.normalize(embeddings - embeddings @ directions.T @ directions)


def fit_novelty_tensors(embeddings: Tensor, classes: Tensor) -> dict[str, Tensor]:
    """Return the float16 arguments of a `NoveltyScorer` for these training `embeddings`.

    The whitening is (I + Σ / s)^(-1/2) on the leading eigenvectors of the within-class covariance
    Σ of the normalised embeddings, where s is its mean eigenvalue.
    """
    embeddings, membership = F.normalize(embeddings), F.one_hot(classes).float()
    class_means = membership.T @ embeddings / membership.sum(0).clamp_min(1)[:, None]
    residuals = embeddings - class_means[classes]
    _, singular_values, eigenvectors = torch.linalg.svd(residuals, full_matrices=False)
    variances = singular_values.square()
    relative_variances = variances / (variances.sum() / embeddings.shape[1]).clamp_min(1e-12)
    directions = (1 - (1 + relative_variances).rsqrt()).sqrt()[:, None] * eigenvectors
    directions = directions[:_MAX_DIRECTION_COUNT].half()
    reference = whiten_embeddings(embeddings, directions.float()).half()
    return {"directions": directions, "reference": reference}
