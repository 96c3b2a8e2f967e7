"""The demo dataset: scikit-learn's handwritten digits, each rendered in one of four styles.

The digits are the test set of the UCI Optical Recognition of Handwritten Digits data (Alpaydin and
Kaynak, 1998). Integer arithmetic and uncompressed files give every machine the same bytes.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

_IMAGE_SIDE = 32


def _sample_colour(rng: np.random.RandomState, low: int, high: int) -> np.ndarray:
    return rng.randint(low, high, 3)


def _render_chalk(stroke: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Render noisy light strokes, sheared right, on a dark background."""
    background = _sample_colour(rng, 20, 70) + rng.randint(0, 50, (_IMAGE_SIDE, _IMAGE_SIDE, 1))
    return _blend_stroke(
        _shear_stroke(stroke, 3), rng.randint(110, 256, (_IMAGE_SIDE, _IMAGE_SIDE, 1)), background
    )


def _render_ink(stroke: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Render dark strokes, sheared left, on a light background with horizontal lines."""
    is_ruled_row = (np.arange(_IMAGE_SIDE) + rng.randint(8)) % 8 == 0
    background = _sample_colour(rng, 215, 256) - 110 * is_ruled_row[:, None, None]
    return _blend_stroke(_shear_stroke(stroke, -2), _sample_colour(rng, 0, 90), background)


def _render_neon(stroke: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Render a bright outline on a dark gradient."""
    ramp = np.arange(_IMAGE_SIDE)[None, :, None]
    background = (
        _sample_colour(rng, 0, 130) * ramp + _sample_colour(rng, 0, 130) * (_IMAGE_SIDE - ramp)
    ) // _IMAGE_SIDE
    outline = np.maximum(255 - 3 * abs(stroke - 120), stroke // 2).clip(0)
    return _blend_stroke(outline, rng.permutation([255, rng.randint(120, 256), 40]), background)


def _render_stripes(stroke: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Render dark strokes on diagonal stripes."""
    rows, columns = np.indices((_IMAGE_SIDE, _IMAGE_SIDE, 1))[:2]
    stripe = (rows + rng.choice([-1, 1]) * columns) // rng.randint(3, 6) % 2
    background = np.where(stripe, _sample_colour(rng, 90, 190), _sample_colour(rng, 190, 256))
    return _blend_stroke(stroke, _sample_colour(rng, 0, 110), background)


def _shear_stroke(stroke: np.ndarray, slope_tenths: int) -> np.ndarray:
    shifts = (_IMAGE_SIDE // 2 - np.arange(_IMAGE_SIDE)) * slope_tenths // 10
    return np.stack([np.roll(row, shift, 0) for row, shift in zip(stroke, shifts, strict=True)])


def _blend_stroke(stroke: np.ndarray, foreground: np.ndarray, background: np.ndarray) -> np.ndarray:
    return (stroke * foreground + (255 - stroke) * background) // 255


_RENDERERS = {
    "chalk": _render_chalk,
    "ink": _render_ink,
    "neon": _render_neon,
    "stripes": _render_stripes,
}


def _render_digit(digit: np.ndarray, style: str, rng: np.random.RandomState, file: Path) -> None:
    digit_image = Image.fromarray((digit.astype(int) * 255 // 16).astype(np.uint8))
    canvas = Image.new("L", (_IMAGE_SIDE, _IMAGE_SIDE))
    top_left = (rng.randint(2, 7), rng.randint(1, 4))
    canvas.paste(digit_image.resize((24, 28), Image.Resampling.BICUBIC), top_left)
    pixels = _RENDERERS[style](np.asarray(canvas, dtype=int)[..., None], rng)
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(file, compress_level=0)


def generate_demo_data(output_directory: Path) -> None:
    """Write the demo images to `output_directory`/style/digit/index.png."""
    digits = load_digits()
    rng = np.random.RandomState(0)  # the only generator whose stream is stable across versions
    for rank, index in enumerate(np.argsort(digits.target, kind="stable")):
        style = list(_RENDERERS)[rank % len(_RENDERERS)]
        file = output_directory / style / str(digits.target[index]) / f"{index:04}.png"
        _render_digit(digits.images[index], style, rng, file)


def generate_shortcut_data(
    output_directory: Path, seed: int, minority_share: float
) -> list[tuple[str, str, str, str, bool]]:
    """Write digits whose style follows the class, as in HTCL's Figure 1.

    The digits 0 to 4 are class `0-4` and mostly on stripes, and the others `5-9`, mostly in ink.
    In the test split, which is a third of the images, both styles are equally common.

    Returns:
        Each image's relative path, class, split and style, and whether that style is the rare one.
    """
    digits, rng, rows = load_digits(), np.random.RandomState(seed), []
    for index, (digit, value) in enumerate(zip(digits.images, digits.target, strict=True)):
        split, is_high_digit = "train" if index % 3 else "test", bool(value >= 5)
        is_minority = bool(rng.rand() < (minority_share if split == "train" else 0.5))
        style, path = "ink" if is_high_digit != is_minority else "stripes", f"{index:04}.png"
        _render_digit(digit, style, rng, output_directory / path)
        rows.append((path, "5-9" if is_high_digit else "0-4", split, style, is_minority))
    return rows
