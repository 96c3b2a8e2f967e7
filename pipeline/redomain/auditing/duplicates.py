"""Finds sets of images that show the same picture.

Splitting already detects recompressed and resized copies. This adds mirrored, cropped and slightly
rotated ones: nearest neighbours propose pairs, and an affine alignment of their pixels tests each.
"""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from redomain.artifacts.header_types import JsonObject
from redomain.auditing.inputs import AuditInputs
from redomain.auditing.neighbours import Neighbours, find_neighbours
from redomain.data.image_cache import CachedImages
from redomain.utils.progress import Progress

_SIDE = 48
_PROPOSALS_PER_IMAGE = 3
_BATCH_SIZE = 512
# Each level's side, Gauss-Newton steps, and the gradient correlation that a pair must reach.
_PYRAMID_LEVELS = ((12, 3, 0.6), (16, 4, 0.8), (24, 3, 0.85), (_SIDE, 2, 0.93))
_MIN_CROSS_CLASS_CORRELATION = 0.995  # a small detail, such as a defect, may decide the class
_EDGE_SCALE = 16  # in 8-bit levels; larger gradients saturate
_MIN_TEXTURE_CORRELATION = 0.87
_MIN_OVERLAP = 0.55  # of each image's area


def find_duplicate_sets(inputs: AuditInputs, neighbours: Neighbours) -> np.ndarray:
    """Return, for each image, the index of the first image of its set."""
    originals = pd.factorize(inputs.dataset.samples_with_originals["original_sha256"])[0]
    pairs = np.empty((0, 2), int)
    if inputs.dataset.settings.split.near_duplicates:
        thumbnails = _read_thumbnails(inputs.images)
        pairs = _propose_pairs(thumbnails, neighbours)
        pairs = pairs[originals[pairs[:, 0]] != originals[pairs[:, 1]]]
        correlations = compute_aligned_correlations(thumbnails, pairs)
        is_same_class = inputs.classes[pairs[:, 0]] == inputs.classes[pairs[:, 1]]
        thresholds = np.where(is_same_class, _PYRAMID_LEVELS[-1][2], _MIN_CROSS_CLASS_CORRELATION)
        pairs = pairs[correlations >= thresholds]
    graph = coo_array((np.ones(len(pairs)), originals[pairs].T), (len(originals),) * 2)
    sets = connected_components(graph, directed=False)[1][originals]
    return pd.Series(range(len(sets))).groupby(sets).transform("first").to_numpy()


def describe_duplicates(inputs: AuditInputs, first_indices: np.ndarray) -> JsonObject:
    """Return the sets of duplicates and the leaks. Sets that cross a split or class come first.

    Args:
        first_indices: The result of `find_duplicate_sets`.
    """
    samples = inputs.dataset.samples.assign(split=inputs.dataset.metadata.get("split"))
    is_train = samples["split"].eq("train").fillna(False)
    is_held_out = samples["split"].isin(["val", "test"])
    is_copy = pd.Series(first_indices).duplicated(keep=False).to_numpy()
    columns_by_key = {"classes": "class_name", "domains": "domain", "splits": "split"}
    sets = [
        {"paths": rows["path"].tolist()}
        | {key: sorted(set(rows[column].dropna())) for key, column in columns_by_key.items()}
        for _, rows in samples[is_copy].groupby(first_indices[is_copy])
    ]
    sets.sort(key=lambda item: [len(item[key]) < 2 for key in ("splits", "classes", "domains")])
    has_training_copy = np.isin(first_indices, first_indices[is_train.to_numpy(bool)])
    has_training_group = samples["group"].isin(samples["group"][is_train].dropna())
    return {
        "near_duplicate_count": int(is_copy.sum()) - len(sets),
        "near_duplicates": sets,
        "leaks": {
            "held_out_images": int(is_held_out.sum()),
            "by_copy": samples["path"][is_held_out & has_training_copy].tolist(),
            "by_group": samples["path"][is_held_out & has_training_group].tolist(),
        },
    }


def _read_thumbnails(images: CachedImages) -> Tensor:
    """Return the images' luma as uint8 [image, 1, y, x]."""
    thumbnails = torch.empty(len(images), 1, _SIDE, _SIDE, dtype=torch.uint8)
    for batch in torch.arange(len(images)).split(64):
        pixels = torch.from_numpy(images.read(batch.numpy())).permute(0, 3, 1, 2)
        thumbnails[batch] = (
            _resize_images(pixels, _SIDE).float().mean(1, keepdim=True).round().byte()
        )
    return thumbnails


def _propose_pairs(thumbnails: Tensor, neighbours: Neighbours) -> np.ndarray:
    """Return [pair, 2] indices: neighbours by embedding, and by the centre of the thumbnail."""
    centres = torch.cat(
        [
            _resize_images(batch[..., 4:-4, 4:-4].float(), 8)
            for batch in thumbnails.split(_BATCH_SIZE)
        ]
    ).flatten(1)
    pixel_neighbours = find_neighbours(F.normalize(centres - centres.mean(1, keepdim=True)), 1)
    others = torch.cat(
        [neighbours.indices[:, :_PROPOSALS_PER_IMAGE], pixel_neighbours.indices], 1
    ).numpy()
    pairs = np.stack([np.arange(len(others)).repeat(others.shape[1]), others.ravel()], 1)
    return np.unique(np.sort(pairs), axis=0)


def compute_aligned_correlations(thumbnails: Tensor, pairs: np.ndarray) -> np.ndarray:
    """Return the gradient correlation of each aligned pair, or 0 if a level rejects it."""
    correlations = np.zeros(len(pairs))
    progress = Progress("Aligning similar images", len(pairs), "pairs")
    for start in range(0, len(pairs), _BATCH_SIZE):
        progress.update(start)
        batch = slice(start, start + _BATCH_SIZE)
        first, second = (thumbnails[column].float() for column in pairs[batch].T)
        scores = [_align_images(first, images) for images in (second, second.flip(3))]
        correlations[batch] = torch.maximum(*scores).numpy()
    progress.close()
    return correlations


def _align_images(first: Tensor, second: Tensor) -> Tensor:
    """Align `second` to `first` from coarse to fine, and return their gradient correlations."""
    # `active` indexes the pairs that no level has rejected.
    scores, active = torch.zeros(len(first)), torch.arange(len(first))
    transforms = torch.eye(3).repeat(len(first), 1, 1)
    for side, step_count, min_correlation in _PYRAMID_LEVELS:
        fixed, moving = _resize_images(first[active], side), _resize_images(second[active], side)
        axis = (2 * torch.arange(side) + 1) / side - 1
        grid = torch.stack([*torch.meshgrid(axis, axis, indexing="xy"), torch.ones(side, side)], 2)
        for _ in range(step_count):
            transforms = transforms @ _fit_affine_step(
                fixed, *_warp_images(moving, transforms, grid), grid
            )
        warped, mask = _warp_images(moving, transforms, grid)
        gradients = [_compute_gradients(images) * mask for images in (fixed, warped)]
        correlations = F.cosine_similarity(gradients[0].flatten(1), gradients[1].flatten(1))
        overlaps = mask.sum((1, 2, 3)) / (side - 2) ** 2 * transforms.det().clamp(max=1)
        is_kept = (correlations >= min_correlation) & (overlaps >= _MIN_OVERLAP)
        active, transforms = active[is_kept], transforms[is_kept]
        if not len(active):
            return scores
    # A few strong edges dominate the correlation, so similar outlines must agree in texture too.
    fixed_texture, moving_texture = (
        (values / (values.square().sum(1, keepdim=True).sqrt() + _EDGE_SCALE)).flatten(1)
        for values in gradients
    )
    has_same_texture = (
        F.cosine_similarity(fixed_texture, moving_texture) >= _MIN_TEXTURE_CORRELATION
    )
    return scores.index_put((active,), (correlations * has_same_texture)[is_kept])


def _warp_images(images: Tensor, transforms: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the warped `images`, and a mask of their inner pixels that have a source."""
    points = (grid.flatten(0, 1) @ transforms[:, :2].mT).unflatten(1, grid.shape[:2])
    warped = F.grid_sample(images, points, padding_mode="border", align_corners=False)
    x, y = points[:, None, 1:-1, 1:-1].abs().unbind(4)
    return warped, (torch.maximum(x, y) < 1 - 2 / len(grid)).float()


def _fit_affine_step(fixed: Tensor, warped: Tensor, mask: Tensor, grid: Tensor) -> Tensor:
    """Return the affine map of one Lucas-Kanade step, which also fits a gain and an offset."""
    mean, inner = (fixed + warped) / 2, (..., slice(1, -1), slice(1, -1))
    gradients = _compute_gradients(mean) * (len(grid) / 4)  # per unit of `grid`
    motion = (gradients[:, :, None] * grid.permute(2, 0, 1)[inner]).flatten(1, 2)
    basis = (torch.cat([motion, mean[inner] - 128, 128 * mask], 1) * mask).flatten(2)
    gram = basis @ basis.mT
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-3 * diagonal + 1
    steps = torch.linalg.solve(gram, basis @ (fixed - warped)[inner].flatten(2).mT)
    return torch.eye(3) + F.pad(steps[:, :6].reshape(-1, 2, 3).clamp(-0.3, 0.3), (0, 0, 0, 1))


def _compute_gradients(images: Tensor) -> Tensor:
    """Return the central differences in x and y at the inner pixels, as two channels."""
    dx = images[..., 1:-1, 2:] - images[..., 1:-1, :-2]
    return torch.cat([dx, images[..., 2:, 1:-1] - images[..., :-2, 1:-1]], 1)


def _resize_images(images: Tensor, side: int) -> Tensor:
    return F.interpolate(images, side, mode="bilinear", antialias=True)
