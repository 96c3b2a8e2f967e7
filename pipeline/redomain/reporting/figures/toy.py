"""HTCL's Figure 1: a toy dataset whose given domains mix two colours, and two relabellings."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from redomain.planning.plan import Row
from redomain.planning.table_specs import TableSpec
from redomain.reporting.figures.canvas import create_panels, hide_axes, tile_images
from redomain.steps.heterogeneity import heterogeneity
from redomain.steps.labels import labels

_COLOURS = [(0, 114, 178), (230, 159, 0)]
_SIDE_COUNTS = {"triangle": 3, "square": 4, "disc": 24}
_IMAGES_PER_GROUP = 24  # per shape, colour and given domain
_MAX_IMAGES_PER_PANEL = 24
_SETTINGS = {"preset": "demo", "compute.device": "cpu"}  # the figure is the same under any preset


def draw_toy_example(spec: TableSpec, rows: list[Row]) -> Figure:
    """Generate and label the toy dataset, and show each labeller's domains and heterogeneity H."""
    labeller_names = ["given", "htcl", "style"]
    figure, grid = create_panels(2, len(labeller_names), (3.6, 2.4))
    with TemporaryDirectory() as directory:
        data_directory = _write_toy_dataset(Path(directory, "toy"))
        files = [
            labels(data_directory, Path(directory, f"{name}.parquet"), name, settings=_SETTINGS)
            for name in labeller_names
        ]
        scores = heterogeneity(files, data_directory, _SETTINGS)["H"]
        for name, file, score, axes_column in zip(
            labeller_names, files, scores, grid.T, strict=False
        ):
            domains = pd.read_parquet(file).sample(frac=1, random_state=0).groupby("domain")["path"]
            for axes in axes_column:
                hide_axes(axes)
            axes_column[0].set_title(f"{name}: H = {score:.2f}")
            for (domain, paths), axes in zip(domains, axes_column, strict=False):
                images = [
                    np.asarray(Image.open(data_directory / path))
                    for path in paths[:_MAX_IMAGES_PER_PANEL]
                ]
                axes.imshow(tile_images(images, 6))
                axes.set_ylabel(f"domain {domain} ({len(paths)} images)")
    figure.supxlabel("H is measured on held-out images. Lower is more heterogeneous.", size=9)
    return figure


def _write_toy_dataset(root: Path) -> Path:
    """Write the toy images to `root`/domain/shape/, and return `root`."""
    rng = np.random.RandomState(0)
    for shape, side_count in _SIDE_COUNTS.items():
        for index in range(4 * _IMAGES_PER_GROUP):
            image = Image.new("RGB", (128, 128), (245, 245, 245))
            colour = (_COLOURS[index // 2 % 2] + rng.randint(-25, 25, 3)).clip(0, 255)
            bounding_circle = (*rng.randint(56, 72, 2).tolist(), rng.randint(40, 52))
            rotation = rng.randint(-15, 15)
            ImageDraw.Draw(image).regular_polygon(
                bounding_circle, side_count, rotation, tuple(colour.tolist())
            )
            class_directory = root / f"mixed {index % 2}" / shape
            class_directory.mkdir(parents=True, exist_ok=True)
            image.reduce(2).save(class_directory / f"{index}.png")
    return root
