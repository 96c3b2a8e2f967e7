"""Domain generalization using a mixture of multiple latent domains (Matsuura and Harada, 2020)."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from torch import Tensor, nn

from redomain.batching.batches import Batch, TrainingSet
from redomain.config.distributions import Choice
from redomain.engine.objective import Objective, Task, TrainingRun, weighted
from redomain.engine.validation import evaluation_mode
from redomain.kinds import IntAtLeastTwo, NonNegativeInt, Weight
from redomain.nn.functional import compute_mean_entropy, reverse_gradient
from redomain.nn.stages import compute_channel_moments

COMPARES_DOMAINS = False
NEEDS_IMAGES = True
SEARCH_SPACE = {"cluster_count": Choice(2, 3, 4)}
_HIDDEN_WIDTH = 1024
_PCA_WIDTH = 256
_MIN_CLUSTERING_INTERVAL = 10  # steps; an epoch of a small dataset can be a single step


class MMLD(Objective, capturable=True):
    """Clusters style statistics in each epoch, and hides the clusters from a discriminator.

    Args:
        weight: The final scale of the discriminator's reversed gradient.
        entropy_weight: The final weight of the predictions' entropy.
        stages: The indices of the backbone's stages whose statistics are clustered.
    """

    clusters: Tensor  # of each training image
    cluster_weights: Tensor
    ramp: Tensor  # a tensor, since a changed float attribute would capture the step again

    def __init__(
        self,
        task: Task,
        *,
        weight: Weight = 1.0,
        entropy_weight: Weight = 1.0,
        cluster_count: IntAtLeastTwo = 3,
        stages: tuple[NonNegativeInt, ...] = (1, 2),
    ) -> None:
        super().__init__(task)
        self.backbone.check_stage_indices("stage2.mmld.stages", stages)
        self.weight, self.entropy_weight, self.stages = weight, entropy_weight, stages
        self.discriminator = nn.Sequential()
        for width in (task.backbone.width, _HIDDEN_WIDTH):
            self.discriminator.extend([nn.Linear(width, _HIDDEN_WIDTH), nn.ReLU(), nn.Dropout(0.5)])
        self.discriminator.append(nn.Linear(_HIDDEN_WIDTH, cluster_count))
        buffers = {
            "clusters": torch.zeros(task.image_count, dtype=torch.long),
            "cluster_weights": torch.ones(cluster_count),
            "ramp": torch.ones(()),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def before_step(self, run: TrainingRun) -> None:
        self.ramp.fill_(2 / (1 + math.exp(-10 * (run.step + 1) / run.steps)) - 1)
        steps_per_epoch = len(run.data.classes) // run.data.sampler.batch_size
        if run.step % max(_MIN_CLUSTERING_INTERVAL, steps_per_epoch) == 0:
            self._update_clusters(run.data)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        logits = self.classifier(features)
        cluster_logits = self.discriminator(reverse_gradient(features, self.weight * self.ramp))
        clusters = self.clusters[batch.indices]
        return {
            "classification": F.cross_entropy(logits, batch.classes),
            "domain": F.cross_entropy(cluster_logits, clusters, self.cluster_weights),
            **weighted("entropy", self.entropy_weight, self.ramp * compute_mean_entropy(logits)),
        }

    def _update_clusters(self, data: TrainingSet) -> None:
        with evaluation_mode(self):
            batches = data.iterate_plain_batches()
            styles = torch.cat([self.compute_styles(batch.images).cpu() for batch in batches])
        if not styles.isfinite().all():
            return  # the trainer reports the divergence
        cluster_count = len(self.cluster_weights)
        seed = int(torch.randint(2**31, ()))
        reduced = PCA(min(_PCA_WIDTH, *styles.shape), random_state=seed).fit_transform(
            styles.numpy()
        )
        clusters = KMeans(min(cluster_count, len(styles)), random_state=seed).fit_predict(reduced)
        clusters = match_clusters(clusters, self.clusters.cpu().numpy(), cluster_count)
        self.clusters.copy_(torch.from_numpy(clusters))
        self.cluster_weights.copy_(1 / self.clusters.bincount(minlength=cluster_count).clamp_min(1))

    def compute_styles(self, images: Tensor) -> Tensor:
        """Return the channel means and deviations of the selected stages, as [image, feature]."""
        moments: list[Tensor] = []

        def record_moments(index: int, stage: Tensor) -> None:
            if index in self.stages:
                moments.extend(compute_channel_moments(stage, epsilon=1e-5))

        with self.backbone.hook_stages(record_moments):
            self.backbone(images)
        return torch.cat([moment.flatten(1) for moment in moments], 1)


def match_clusters(clusters: np.ndarray, previous: np.ndarray, cluster_count: int) -> np.ndarray:
    """Renumber `clusters` to agree with `previous` on as many images as possible."""
    overlaps = np.zeros((cluster_count, cluster_count), int)
    np.add.at(overlaps, (clusters, previous), 1)
    return linear_sum_assignment(overlaps, maximize=True)[1][clusters]
