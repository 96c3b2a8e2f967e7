"""Batch sampling. The indices of a batch depend only on the seed and the step."""

import numpy as np
import pandas as pd

_MIN_IMAGES_PER_DOMAIN = 8  # if there are too many domains, each batch samples a subset
_MIN_CELL_SIZE = 2  # images per paired class and domain in a batch
_PAIRED_DIVISOR = 4  # the paired classes fill a quarter of the batch


class Sampler:
    """Samples equally many images from each group. With one group, it is an ordinary shuffle.

    Args:
        groups: The group of each image.
        classes: The class of each image.
        paired_domain_count: How many domains should each have same-class images in a batch, or 0.
            If uniform sampling makes that unlikely, part of each batch comes from a few classes.
            Restricting whole batches would bias BatchNorm and the gradient, and leave some classes
            unlearned.
    """

    def __init__(
        self,
        groups: np.ndarray,
        classes: np.ndarray,
        batch_size: int,
        seed: int,
        paired_domain_count: int = 0,
    ) -> None:
        self.members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        self.classes, self.batch_size, self.seed = classes, batch_size, seed
        max_group_count = max(2, batch_size // _MIN_IMAGES_PER_DOMAIN)
        self.groups_per_batch = min(len(self.members), max_group_count)
        self.class_ids = np.unique(classes)
        self.paired_class_count = len(self.class_ids)
        if paired_domain_count:
            images_per_domain = batch_size // min(paired_domain_count, max_group_count)
            if images_per_domain < 2 * len(self.class_ids):
                self.paired_class_count = max(
                    1, images_per_domain // (_PAIRED_DIVISOR * _MIN_CELL_SIZE)
                )
        self._epoch_permutations: dict[int, tuple[int, np.ndarray]] = {}

    def draw_indices(self, step: int) -> np.ndarray:
        """Return the image indices of the batch at `step`, ordered by group."""
        rng = np.random.default_rng([self.seed, step, 0])
        groups = np.sort(rng.permutation(len(self.members))[: self.groups_per_batch])
        group_slots = np.array_split(np.arange(self.batch_size), len(groups))
        paired_classes = None
        if self.paired_class_count < len(self.class_ids):
            paired_classes = rng.choice(self.class_ids, self.paired_class_count, replace=False)
        parts = []
        for group, slots in zip(groups.tolist(), group_slots, strict=True):
            pool, count = self.members[group], len(slots)
            if len(groups) == len(self.members):
                indices = self._get_epoch_slice(group, step, count)
            else:
                indices = np.resize(rng.permutation(pool), count)
            if paired_classes is not None:
                indices = self._add_class_pairs(indices, pool, paired_classes, rng)
            parts.append(indices)
        return np.concatenate(parts)

    def _add_class_pairs(
        self,
        indices: np.ndarray,
        pool: np.ndarray,
        paired_classes: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Replace part of `indices` with images of `pool` in the classes of `paired_classes`."""
        pool_classes = self.classes[pool]
        cell_size = max(_MIN_CELL_SIZE, len(indices) // (_PAIRED_DIVISOR * len(paired_classes)))
        cells = [
            rng.permutation(pool[pool_classes == class_id])[:cell_size]
            for class_id in paired_classes
        ]
        paired = np.concatenate(cells)
        # Duplicates of paired images go last, so that they are truncated first.
        others = indices[np.argsort(np.isin(indices, paired), kind="stable")]
        return np.concatenate([paired, others])[: len(indices)]

    def _get_epoch_slice(self, group: int, step: int, count: int) -> np.ndarray:
        members = self.members[group]
        epoch, batch_index = divmod(step, max(1, len(members) // count))
        if self._epoch_permutations.get(group, (-1,))[0] != epoch:
            rng = np.random.default_rng([self.seed, epoch, 1 + group, 1])
            self._epoch_permutations[group] = epoch, rng.permutation(members)
        _, permutation = self._epoch_permutations[group]
        # A group with fewer than `count` images is repeated.
        return np.resize(permutation[batch_index * count : (batch_index + 1) * count], count)


def sample_balanced(indices: np.ndarray, groups: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` of `indices`, sorted, and balanced across `groups[indices]`."""
    shuffled = pd.Series(np.random.RandomState(0).permutation(indices))
    ranks = shuffled.groupby(groups[shuffled]).cumcount()
    return np.sort(shuffled.to_numpy()[np.argsort(ranks.to_numpy(), kind="stable")[:max_count]])
