"""Turns decoded images into a model's input pixels, from the cache and from files alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from redomain.artifacts.header_types import DomainClassifierHeader, ModelHeader
from redomain.data.intensity import (
    IntensityRange,
    IntensityStatistics,
    choose_ranges,
    scale_to_rgb,
)
from redomain.errors import format_truncated_list
from redomain.utils.progress import log_warning

Size = tuple[int, int]


class DecodedImage(NamedTuple):
    """An image resized to a square, in a form that serves every `Preprocessing`."""

    pixels: np.ndarray  # uint8 [y, x, RGB]; a high-bit-depth image is at its type's nominal range
    size: Size  # the original's width and height
    # The original is at the training size. It is upscaled by nearest neighbour, which is lossless.
    is_native: bool
    statistics: IntensityStatistics | None = None  # with `values`, for a high-bit-depth image
    values: np.ndarray | None = None  # float32 [y, x, channel]


@dataclass(frozen=True)
class Preprocessing:
    """The part of a model's preprocessing that is stored in its header.

    Attributes:
        intensity_ranges: The range of each sample type in the training images. An image of another
            type gets a range from its own values. None gives every type its nominal range.
        native_size: The side of the images that are not resampled, or None to resample all.
    """

    intensity_ranges: dict[str, IntensityRange] | None = None
    native_size: int | None = None

    @classmethod
    def from_header(cls, header: ModelHeader | DomainClassifierHeader) -> Preprocessing:
        """Return the preprocessing in a model's `header`, where it is optional."""
        return cls(**header.get("preprocessing", {}))

    def get_range(self, statistics: IntensityStatistics | None) -> IntensityRange | None:
        """Return the range of an image's `values`, or None if its `pixels` are used as they are."""
        if statistics is None or self.intensity_ranges is None:
            return None
        ranges = choose_ranges([statistics]) | self.intensity_ranges
        low, high = ranges.get(statistics.sample_type, (0, statistics.default_white))
        is_default = low == 0 and high == statistics.default_white
        return (float(low), float(high)) if low < high and not is_default else None

    def get_content_key(
        self, sha256: str, is_native: bool, statistics: IntensityStatistics | None
    ) -> str:
        """Return a string that identifies what `render_pixels` returns for the file `sha256`."""
        key = f"{sha256}:padded" if is_native and self.native_size else sha256
        intensity_range = self.get_range(statistics)
        return f"{key}:{intensity_range}" if intensity_range else key

    def render_pixels(self, image: DecodedImage) -> np.ndarray:
        """Return uint8 [y, x, RGB] of the shape of `image.pixels`.

        With a `native_size`, a native image is in the top left corner, padded with its edges.
        """
        pixels, side = image.pixels, len(image.pixels)
        if intensity_range := self.get_range(image.statistics):
            assert image.values is not None
            pixels = scale_to_rgb(image.values, intensity_range)
        if not image.is_native:
            return pixels
        original_side = image.size[0]
        indices = ((np.arange(original_side) + 0.5) * side / original_side).astype(int)
        if self.native_size:
            indices = indices.take(np.arange(side), mode="clip")
        pixels = pixels.take(indices, 0).take(indices, 1)
        return pixels if self.native_size else resize_image(Image.fromarray(pixels), side)

    def warn_about_flat_images(self, count: int, paths: Sequence[str] = ()) -> None:
        """Log that `count` images to classify are flat, if any are, with their `paths` if known."""
        if not count:
            return
        examples = f": {format_truncated_list(sorted(paths))}" if paths else ""
        ranges = "".join(
            f" It reads {sample_type} values from {low:g} (black) to {high:g} (white)."
            for sample_type, (low, high) in (self.intensity_ranges or {}).items()
        )
        log_warning(
            f"{count:,} of the images are flat (almost one colour) as the model reads them, so "
            f"their predictions are unreliable{examples}.{ranges}"
        )


def resize_image(image: Image.Image, side: int, is_native: bool = False) -> np.ndarray:
    """Resize `image` to a square, as `DecodedImage` holds it."""
    # Bicubic, because training resamples once more, and bilinear twice would blur.
    resampling = Image.Resampling.NEAREST if is_native else Image.Resampling.BICUBIC
    return np.asarray(image.resize((side, side), resampling))
