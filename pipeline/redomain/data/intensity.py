"""Maps images with more than 8 bits per sample to 8 bits. Their files declare no value range."""

from typing import NamedTuple

import numpy as np
from PIL import Image

IntensityRange = tuple[float, float]  # the values that become 0 and 255

_INTEGER_WHITE_LEVELS = tuple(2**bit_count - 1 for bit_count in (*range(8, 15), 16))
_FLOAT_WHITE_LEVELS = (1, 255, 65535)
_FLOAT_OVERSHOOT = 0.1  # of the white level; resampling and calibration exceed a nominal range
_MAX_MAGNITUDE = 1e30  # larger floats are no-data markers
_OUTLIER_FRACTION = 1e-3  # at each end
_FLAT_LEVEL_COUNT = 16


class IntensityStatistics(NamedTuple):
    """Describes the values of one high-bit-depth image."""

    sample_type: str  # uint16, int32 or float32
    channel_count: int  # gray, RGB or RGBA
    low: float  # the extremes, without outliers such as hot pixels
    high: float
    default_white: float  # the value that `convert_by_default` maps to 255


def convert_by_default(values: np.ndarray) -> np.ndarray:
    """Convert `values` to uint8 by the nominal range of their type."""
    if values.itemsize == 2:
        return (values >> 8).astype(np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = values.astype(np.float32) * (255 / _get_default_white(values))
        return scaled.round().clip(0, 255).astype(np.uint8)


def _get_default_white(values: np.ndarray) -> float:
    if values.itemsize == 2:
        return 65535
    maximum = values.max()
    return next((level for level in _FLOAT_WHITE_LEVELS if maximum <= level), maximum)


def measure_intensities(values: np.ndarray) -> tuple[np.ndarray, IntensityStatistics]:
    """Return `values` [y, x, channel] as finite float32, and their statistics.

    NaN and no-data markers become the image's low value, or its high value if they are positive.
    """
    floats = values.astype(np.float32)
    is_valid = np.abs(floats) < _MAX_MAGNITUDE
    valid_values = floats[..., :3][is_valid[..., :3]]  # without alpha
    low = high = 0.0
    if count := len(valid_values):
        outlier_count = min(values.shape[2] + int(count * _OUTLIER_FRACTION), (count - 1) // 2)
        ranks = [outlier_count, count - 1 - outlier_count]
        low, high = np.partition(valid_values, ranks)[ranks].tolist()
    floats[~is_valid] = np.where(floats[~is_valid] > 0, high, low)
    return floats, IntensityStatistics(
        values.dtype.name, values.shape[2], low, high, float(_get_default_white(values))
    )


def choose_ranges(statistics: list[IntensityStatistics]) -> dict[str, IntensityRange]:
    """Choose one range for all images of each sample type, unless they have only one value."""
    ranges = {}
    for sample_type in sorted({image.sample_type for image in statistics}):
        images = [image for image in statistics if image.sample_type == sample_type]
        low, high = min(image.low for image in images), max(image.high for image in images)
        if low < high:
            ranges[sample_type] = _choose_range(low, high, sample_type == "float32")
    return ranges


def _choose_range(low: float, high: float, is_float: bool) -> IntensityRange:
    """Return the first nominal range that contains the values, if they use enough of it."""
    overshoot = _FLOAT_OVERSHOOT if is_float else 0
    min_used_fraction = 1 / 4 if is_float else _FLAT_LEVEL_COUNT / 256
    for white in _FLOAT_WHITE_LEVELS if is_float else _INTEGER_WHITE_LEVELS:
        is_in_range = -overshoot <= low / white and high / white <= 1 + overshoot
        if is_in_range and high - low >= min_used_fraction * white:
            return 0.0, float(white)
    return low, high


def scale_to_rgb(values: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    """Map float `values` [y, x, channel] linearly to uint8 RGB, with transparency on white."""
    low, high = intensity_range
    colours = (values[..., :3].clip(low, high) - low) / (high - low)
    if values.shape[2] == 4:
        colours = 1 - (1 - colours) * (values[..., 3:] / 65535).clip(0, 1)
    pixels = (colours * 255).round().astype(np.uint8)
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)


def is_flat(pixels: np.ndarray) -> bool:
    """Return whether each channel of uint8 RGB `pixels` is almost constant, apart from outliers."""
    cumulative_counts = np.reshape(Image.fromarray(pixels).histogram(), (3, 256)).cumsum(1)
    fractions = cumulative_counts / cumulative_counts[:, -1:]
    spans = (np.abs(fractions - 0.5) < 0.5 - _OUTLIER_FRACTION).sum(1)
    return bool(spans.max() < _FLAT_LEVEL_COUNT)
