"""Generates ColoredMNIST (Arjovsky et al., 2019) from MNIST, with DomainBed's three domains."""

import gzip
import math
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from redomain.errors import RedomainError

# By domain, the probability that the colour contradicts the label.
COLOUR_NOISE = {"plus_90": 0.1, "plus_80": 0.2, "minus_90": 0.9}
_LABEL_NOISE = 0.25
_CLASS_NAMES = ("5_to_9", "0_to_4")
_IDX_PREFIXES = (b"\0\0\x08\x01", b"\0\0\x08\x03")  # unsigned bytes, in 1 or 3 dimensions


def read_idx_file(file: Path) -> np.ndarray:
    """Return the images or digits in one of MNIST's gzipped IDX files.

    Raises:
        RedomainError: `file` is no such file. The message is a fragment, as in `unpack_archive`.
    """
    try:
        content = gzip.decompress(file.read_bytes())
        if not content.startswith(_IDX_PREFIXES):
            raise ValueError
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        return np.frombuffer(content, np.uint8, math.prod(shape), 4 + 4 * len(shape)).reshape(shape)
    except gzip.BadGzipFile, zlib.error, EOFError, ValueError, struct.error:
        raise RedomainError("a corrupt archive: not a complete gzipped IDX file") from None


def generate_colored_mnist(arrays: Iterable[np.ndarray], output_directory: Path) -> None:
    """Write domain/class/image files from MNIST's image and digit `arrays`, given in any order.

    The class is whether the digit is below 5, flipped with probability 0.25. The digit is green
    for that class and red for the other, flipped with the domain's probability.

    Raises:
        RedomainError: An array of images has no array of digits of the same length, or vice versa.
    """
    by_length = sorted(arrays, key=len, reverse=True)
    image_sets, digit_sets = ([a for a in by_length if a.ndim == rank] for rank in (3, 1))
    if list(map(len, image_sets)) != list(map(len, digit_sets)):
        raise RedomainError("an incomplete copy: each file of images needs its file of labels")
    images, digits = np.concatenate(image_sets), np.concatenate(digit_sets)
    rng = np.random.RandomState(0)  # its stream is the same in every NumPy version
    order = rng.permutation(len(images))
    for offset, (domain, colour_noise) in enumerate(COLOUR_NOISE.items()):
        indices = order[offset :: len(COLOUR_NOISE)]
        labels = (digits[indices] < 5) ^ (rng.random_sample(len(indices)) < _LABEL_NOISE)
        channels = labels ^ (rng.random_sample(len(indices)) < colour_noise)
        for class_name in _CLASS_NAMES:
            (output_directory / domain / class_name).mkdir(parents=True)
        for index, label, channel in zip(indices, labels.tolist(), channels.tolist(), strict=True):
            pixels = np.zeros((*images[index].shape, 3), np.uint8)
            pixels[..., int(channel)] = images[index]
            file = output_directory / domain / _CLASS_NAMES[label] / f"{index:05d}.png"
            Image.fromarray(pixels).save(file, compress_level=0)  # the same bytes with any zlib
