"""Thumbnails and the embedding plot, for the pages of `audit` and `inspect`."""

import io
from dataclasses import dataclass

import numpy as np
import pandas as pd
from PIL import Image

from redomain.data.binning import bin_values
from redomain.data.image_cache import CachedImages

MAX_PLOTTED_POINTS = 1200
_MAX_PLOTTED_COLUMNS = 100
_THUMBNAIL_SIZE = 84  # pixels
# Okabe and Ito's colour-blind safe palette, then colours of Paul Tol's muted one.
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933", "#444444"),
    *("#882255", "#332288", "#ddcc77", "#aa4499", "#bbbbbb"),
)


@dataclass(frozen=True)
class ScatterPlot:
    """The argument of the macro `render_scatter_plot`."""

    points: list[tuple[int, int, list[str], str]]  # x, y, a colour per legend, path
    legends: dict[str, list[tuple[str, str]]]  # by column: value, colour


def encode_thumbnail(images: CachedImages, index: int) -> bytes:
    """Return a small JPEG of the image at `index`."""
    image = Image.fromarray(images.read(np.array([index]))[0])
    buffer = io.BytesIO()
    image.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def build_scatter_plot(points: pd.DataFrame, columns: pd.DataFrame) -> ScatterPlot:
    """Return a plot of `points` (`x`, `y` and `path`), to be coloured by any of `columns`."""
    # Scale to the macro's 500 × 500 view box, with a margin of 10.
    positions = points[["x", "y"]].to_numpy()
    positions = 10 + 480 * (positions - positions.min(0)) / np.ptp(positions, axis=0).clip(1e-9)
    binned = {
        name: bin_values(columns[name], len(_COLOURS) - 1).cat
        for name in columns.columns[columns.nunique() > 1][:_MAX_PLOTTED_COLUMNS]
    }
    codes = np.array([values.codes for values in binned.values()], int).reshape(-1, len(points))
    colours = np.array(_COLOURS)[codes.T].tolist()
    return ScatterPlot(
        list(zip(*positions.round().astype(int).T.tolist(), colours, points["path"], strict=True)),
        {
            name: list(zip(values.categories, _COLOURS, strict=False))
            for name, values in binned.items()
        },
    )
