"""HTCL's stage 2 (Tong et al., 2023, §5.2), as in the authors' code."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Objective, Task, weighted
from redomain.kinds import Weight
from redomain.nn import masked_ops
from redomain.nn.moment_distance import compute_alignment_loss, compute_moment_distance

SEARCH_SPACE = {"contrastive_weight": LogUniform(0.1, 10), "alignment_weight": LogUniform(0.1, 10)}


class HTCL(Objective, capturable=True):
    """Combines a contrastive loss on sets of images with domain alignment.

    The anchor is one class in one domain. Its positives are that class in the other domains, and
    its negatives are the other classes in the same domain.
    """

    needs_class_pairs = True

    def __init__(
        self, task: Task, *, contrastive_weight: Weight = 1.0, alignment_weight: Weight = 1.0
    ) -> None:
        super().__init__(task)
        self.contrastive_weight, self.alignment_weight = contrastive_weight, alignment_weight

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the terms of Eq. 14."""
        features = self.backbone(batch.images)
        gram, width = masked_ops.compute_gram_matrix(features), features.shape[1]
        domains = masked_ops.build_membership_mask(batch.domains, self.task.domain_count)
        triplets = draw_triplets(batch.classes, batch.domains)
        contrastive_term = compute_contrastive_loss(gram, width, triplets, domains)
        return {
            "classification": F.cross_entropy(self.classifier(features), batch.classes),
            **weighted("contrastive", self.contrastive_weight, contrastive_term),
            **weighted(
                "alignment", self.alignment_weight, compute_alignment_loss(gram, width, domains)
            ),
        }


def draw_triplets(classes: Tensor, domains: Tensor) -> Tensor:
    """Sample the anchor, positive and negative sets of Eq. 12, each at the smallest one's size.

    Returns:
        A [3, image, image] mask. Each triplet is in the row of the first image of its domain and
        class. All other rows are empty, as are those whose sets would have fewer than two members.
    """
    same_class = masked_ops.build_equality_mask(classes)
    same_domain = masked_ops.build_equality_mask(domains)
    anchors = same_class & same_domain
    full_sets = torch.stack([anchors, same_class & ~same_domain, ~same_class & same_domain])
    set_sizes = full_sets.sum(2).amin(0)
    set_sizes = set_sizes * (masked_ops.mark_first_occurrences(anchors) & (set_sizes >= 2))
    sort_keys = torch.rand(full_sets.shape, device=classes.device).masked_fill(~full_sets, 2)
    return sort_keys.argsort().argsort() < set_sizes[:, None]


def compute_contrastive_loss(gram: Tensor, width: int, triplets: Tensor, domains: Tensor) -> Tensor:
    """Return Eq. 12: each domain's sum divided by its anchor count, averaged over domains."""
    anchors, positives, negatives = triplets
    positive_distances = compute_moment_distance(gram, width, anchors, positives)
    negative_distances = compute_moment_distance(gram, width, anchors, negatives)
    terms = torch.log1p(positive_distances / negative_distances.clamp_min(1e-12))  # 0 in empty rows
    anchor_counts = domains.to(gram.dtype) @ anchors.sum(1).to(gram.dtype)
    per_domain = domains.to(gram.dtype) @ terms / anchor_counts.clamp_min(1)
    return masked_ops.compute_masked_mean(anchor_counts > 0, per_domain).float()
