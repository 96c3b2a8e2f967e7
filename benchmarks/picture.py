"""python -m benchmarks.picture

Renders docs/domains.png: the domains that `style` discovers in the demo data, without its labels.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.metrics import normalized_mutual_info_score as nmi

from benchmarks.labellers import hide_domains, run_labeller
from redomain.data import demo
from redomain.reporting.figures import canvas

_COLUMN_COUNT = 10


def render_domains(root: Path, rows: pd.DataFrame) -> bytes:
    """Return a PNG of sample images under `root`: shuffled, then grouped by discovered domain."""

    def build_grid(selected_rows: pd.DataFrame) -> np.ndarray:
        return canvas.tile_images(
            [np.asarray(Image.open(root / path)) for path in selected_rows["path"]], _COLUMN_COUNT
        )

    shuffled, domain_count = rows.sample(frac=1, random_state=0), rows["domain"].nunique()
    sample_rows = (
        shuffled.groupby("domain").head(_COLUMN_COUNT).sort_values("domain", kind="stable")
    )
    with canvas.use_style():
        figure, ((shuffled_axes, grouped_axes),) = canvas.create_panels(
            1, 2, (4, 0.3 * domain_count)
        )
        canvas.hide_axes(shuffled_axes, "A folder with classes only").imshow(
            build_grid(sample_rows.sample(frac=1, random_state=0))
        )
        agreement = nmi(rows["truth"], rows["domain"])
        title = f"The {domain_count} domains found, one to a row (NMI {agreement:.2f})"
        canvas.hide_axes(grouped_axes, title).imshow(build_grid(sample_rows))
        return canvas.render_figure(figure, "png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        demo.generate_demo_data(labelled := Path(directory, "styled"))
        unlabelled = hide_domains(labelled, Path(directory, "hidden"))
        png_bytes = render_domains(
            unlabelled, run_labeller(unlabelled, Path(directory, "labels.parquet"))[0]
        )
    (Path(__file__).parents[1] / "docs/domains.png").write_bytes(png_bytes)
