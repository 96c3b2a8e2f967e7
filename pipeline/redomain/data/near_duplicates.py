"""Finds images that show the same picture: recompressed, resized, or shifted like video frames.

A k-d tree of low DCT frequencies proposes pairs. A perceptual hash of those frequencies cannot tell
line drawings apart, so each pair is then aligned and compared pixel by pixel on its thumbnails.
"""

from collections.abc import Callable, Iterator, Sequence
from tempfile import TemporaryFile

import joblib
import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet
from scipy.fft import dctn
from scipy.spatial import KDTree

from redomain.data.decode import UnreadableError
from redomain.data.preprocessing import Size
from redomain.utils.progress import Progress

ReadImage = Callable[[int], tuple[np.ndarray, Size]]  # as `decode_image`, from the side in pixels

_SIDE = 64
_BLOCK_SIZE = 256
_FREQUENCY_COUNT = 5  # per axis
_NEIGHBOUR_COUNT = 6
_MAX_DESCRIPTOR_DISTANCE = 0.4
_MAX_COLOUR_DISTANCE = 8  # RMS of the chroma of 4 × 4 cells, in 8-bit levels
_MAX_BRIGHTNESS_DISTANCE = 25
_MAX_CONTRAST_RATIO = 1.4
# Residuals are relative to the RMS gradient, so they read as a displacement in thumbnail pixels.
_MAX_COARSE_RESIDUAL = 0.6
_MAX_RESIDUAL = 0.33
# Across classes, a small detail such as a defect may be what decides the class.
_MAX_CROSS_CLASS_RESIDUAL = 0.15
_MAX_CROSS_CLASS_PEAK = 16  # the largest difference at any pixel, in 8-bit levels
_PAIR_BATCH_SIZE = 128

_THUMBNAIL = np.dtype(
    [
        ("luma", np.uint8, (_SIDE, _SIDE)),
        ("chroma", np.uint8, (4, 4, 2)),
        ("frequencies", np.float32, _FREQUENCY_COUNT**2),
        ("resolution", np.int32),  # the original's shorter side; 0 if it is unreadable
    ]
)


def find_near_duplicates(
    readers: Sequence[ReadImage], class_names: Sequence[str]
) -> list[list[int]]:
    """Return the sets of two or more indices whose images are near-duplicates."""
    progress = Progress("Looking for near-duplicates", len(readers), "images")
    worker_count = min(joblib.cpu_count(), 1 + len(readers) // 1000)
    starts = range(0, len(readers), _BLOCK_SIZE)
    jobs = (joblib.delayed(_read_thumbnails)(readers[i : i + _BLOCK_SIZE]) for i in starts)
    with TemporaryFile() as file:
        blocks = joblib.Parallel(worker_count, return_as="generator")(jobs)
        for start, block in zip(starts, blocks, strict=True):
            file.write(block.tobytes())
            progress.update(start)
        file.flush()
        return _cluster_thumbnails(np.asarray(np.memmap(file, _THUMBNAIL, "r")), class_names)


def _read_thumbnails(readers: Sequence[ReadImage]) -> np.ndarray:
    thumbnails = np.zeros(len(readers), _THUMBNAIL)
    for index, read in enumerate(readers):
        try:
            pixels, size = read(_SIDE)
        except UnreadableError:  # reported later, when the cache is written
            continue
        image = Image.fromarray(pixels)
        luma = np.asarray(image.convert("L"))
        chroma = np.asarray(image.reduce(_SIDE // 4).convert("YCbCr"))[..., 1:]
        frequencies = dctn(luma, norm="ortho")[:_FREQUENCY_COUNT, :_FREQUENCY_COUNT] / _SIDE
        thumbnails[index] = luma, chroma, frequencies.ravel(), min(size)
    return thumbnails


def _cluster_thumbnails(thumbnails: np.ndarray, class_names: Sequence[str]) -> list[list[int]]:
    frequencies = np.array(thumbnails["frequencies"])
    contrast = np.linalg.norm(frequencies[:, 1:], axis=1)
    descriptors = frequencies[:, 1:] / np.maximum(contrast, 1e-6)[:, None]
    clusters = DisjointSet(range(len(thumbnails)))
    indices = np.flatnonzero(contrast > 0.5)  # a blank image has nothing to match by
    is_query = np.ones(len(indices), bool)
    while is_query.any():
        pairs = indices[_find_neighbour_pairs(descriptors[indices], is_query)]
        pairs = pairs[
            _have_similar_colour(*thumbnails["chroma"][pairs.T])
            & (np.ptp(frequencies[pairs, 0], axis=1) < _MAX_BRIGHTNESS_DISTANCE)
            & (np.ptp(np.log(contrast[pairs]), axis=1) < np.log(_MAX_CONTRAST_RATIO))
        ]
        for first, second, motion, sigma in _align_pairs(thumbnails, pairs):
            if not clusters.connected(first, second):
                lumas = thumbnails["luma"][[first, second]]
                is_same_class = class_names[first] == class_names[second]
                if _are_near_duplicates(lumas, motion, sigma, is_same_class):
                    clusters.merge(first, second)
        # A large cluster fills its members' neighbour lists, so search again from one member.
        indices, counts = np.unique([clusters[i] for i in indices.tolist()], return_counts=True)
        is_query = counts > _NEIGHBOUR_COUNT // 2
    return sorted(sorted(members) for members in clusters.subsets() if len(members) > 1)


def _find_neighbour_pairs(descriptors: np.ndarray, is_query: np.ndarray) -> np.ndarray:
    """Return [pair, 2] indices, each pair once. The search is approximate, to stay near linear."""
    queries = np.flatnonzero(is_query)
    _, neighbours = KDTree(descriptors).query(
        descriptors[queries],
        _NEIGHBOUR_COUNT + 1,
        eps=3,
        distance_upper_bound=_MAX_DESCRIPTOR_DISTANCE,
    )
    rows, columns = np.nonzero(neighbours < len(descriptors))
    pairs = np.unique(np.sort(np.stack([queries[rows], neighbours[rows, columns]], 1)), axis=0)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def _have_similar_colour(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare [pair, y, x, 2] chroma. A grayscale image may be a copy of an image of any colour."""
    chromas = np.stack([first, second]).astype(np.float32) - 128
    has_gray = (np.abs(chromas).max((2, 3, 4), initial=0) <= 1).any(0)
    distances = np.sqrt(np.square(chromas[0] - chromas[1]).mean((1, 2, 3)))
    return has_gray | (distances < _MAX_COLOUR_DISTANCE)


def _align_pairs(
    thumbnails: np.ndarray, pairs: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray, float]]:
    """Yield the pairs that roughly match at half size, with their motion and the blur to use."""
    low, high = np.sort(np.minimum(thumbnails["resolution"][pairs], _SIDE)).T
    sigmas = np.where(low > 0.9 * high, 1, _SIDE / low)  # hides the larger original's extra detail
    for sigma in np.unique(sigmas).tolist():
        selected = pairs[sigmas == sigma]
        for batch in np.array_split(selected, -(-len(selected) // _PAIR_BATCH_SIZE)):
            lumas = thumbnails["luma"][batch.T].astype(np.float32)
            halved = (lumas[..., ::2, ::2] + lumas[..., 1::2, 1::2]) / 2
            residuals, _, motions = _fit_motion(halved, max(1.0, sigma / 2))
            for index in np.flatnonzero(residuals < _MAX_COARSE_RESIDUAL):
                yield *batch[index].tolist(), 2 * motions[index], sigma


def _are_near_duplicates(
    lumas: np.ndarray, motion: np.ndarray, sigma: float, is_same_class: bool
) -> bool:
    """Return whether two thumbnails agree after their `motion` and a change of exposure."""
    shift, zoom = motion[:2], motion[2:] / (_SIDE / 2)
    aligned = lumas.astype(np.float32)
    # Each moves half of the way, so that interpolation blurs both alike.
    for luma, direction in zip(aligned, (-0.5, 0.5), strict=True):
        offset = direction * (shift - zoom * (_SIDE - 1) / 2)
        luma[:] = ndimage.affine_transform(
            luma, 1 + direction * zoom, offset, order=1, mode="nearest"
        )
    (residual,), (peak,), _ = _fit_motion(aligned[:, None, 2:-2, 2:-2], sigma)
    if is_same_class:
        return residual < _MAX_RESIDUAL
    return residual < _MAX_CROSS_CLASS_RESIDUAL and peak < _MAX_CROSS_CLASS_PEAK


def _fit_motion(lumas: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Take one Lucas-Kanade step on [2, pair, y, x].

    Returns each pair's relative RMS residual, its peak residual, and its shift and zoom in y and x.
    """
    blur = ndimage.gaussian_filter1d(np.eye(lumas.shape[-1], dtype=np.float32), sigma)
    first, second = blur.T @ lumas @ blur
    mean, difference = (first + second) / 2, (first - second).reshape(len(first), -1, 1)
    dy, dx = np.gradient(mean, axis=(1, 2))
    axis = np.linspace(-1, 1, len(blur), dtype=np.float32)
    sharpness = ndimage.laplace(mean, axes=(1, 2))
    basis = np.stack([dy, dx, dy * axis[:, None], dx * axis, mean, sharpness], 1)
    basis = basis.reshape(*basis.shape[:2], -1)
    basis -= basis.mean(2, keepdims=True)
    ridge = np.eye(basis.shape[1], dtype=np.float32)
    weights = np.linalg.solve(basis @ basis.mT + ridge, basis @ difference)
    residuals = (difference - basis.mT @ weights - difference.mean(1, keepdims=True))[..., 0]
    gradient = np.sqrt((dy * dy + dx * dx).mean((1, 2))) + 1e-3
    return residuals.std(1) / gradient, np.abs(residuals).max(1), weights[:, :4, 0]
