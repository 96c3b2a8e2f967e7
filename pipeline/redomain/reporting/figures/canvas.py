"""Style, layout and serialisation helpers that all figures share."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_STYLE: Any = {
    "text.parse_math": False,  # a `$` in a name must not start math mode
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@contextmanager
def use_style() -> Iterator[None]:
    """Apply the shared Matplotlib style, and suppress warnings about missing glyphs."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


def create_panels(
    row_count: int, column_count: int, panel_size: tuple[float, float], **subplot_options: Any
) -> tuple[Figure, Any]:
    """Return a figure and its 2-D array of axes. `panel_size` is (width, height) in inches."""
    width, height = panel_size
    figure = Figure(figsize=(max(8, width * column_count), height * row_count + 0.7))
    return figure, figure.subplots(row_count, column_count, squeeze=False, **subplot_options)


def get_colours(count: int) -> list[Any]:
    """Return `count` colours of tab20, dark shades first. They repeat after 20."""
    palette = [mpl.colormaps["tab20"](shade + 2 * hue) for shade in (0, 1) for hue in range(10)]
    return [palette[index % 20] for index in range(count)]


def hide_axes(axes: Axes, title: str = "") -> Axes:
    """Remove the ticks and the frame of `axes`, set its title, and return it."""
    axes.set(xticks=[], yticks=[], title=title, frame_on=False)
    return axes


def tile_images(images: Sequence[np.ndarray], column_count: int) -> np.ndarray:
    """Arrange equally sized (H, W, C) images in a grid, each with a white 1-pixel border."""
    tiles = [np.pad(image, ((1, 1), (1, 1), (0, 0)), constant_values=255) for image in images]
    tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % column_count)
    row_starts = range(0, len(tiles), column_count)
    return np.vstack([np.hstack(tiles[start : start + column_count]) for start in row_starts])


def render_figure(figure: Figure, file_format: str, digest: str = "") -> bytes:
    """Encode `figure` as "png" or "pdf". A PNG stores `digest` in its Description metadata."""
    metadata = {"Description": digest} if file_format == "png" else {"CreationDate": None}
    figure.savefig(buffer := io.BytesIO(), format=file_format, dpi=130, metadata=metadata)
    return buffer.getvalue()
