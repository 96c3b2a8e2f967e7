"""Builds the HTML page that `redomain audit` writes. Its size does not grow with the dataset."""

import pandas as pd

from redomain.artifacts.header_types import JsonObject
from redomain.auditing.findings import format_group
from redomain.data.image_cache import CachedImages
from redomain.reporting.html import render_template
from redomain.reporting.page_parts import ScatterPlot, encode_thumbnail


def render_audit_page(
    facts: JsonObject, plot: ScatterPlot, images: CachedImages, paths: pd.Index
) -> str:
    """Return a self-contained page of `facts`. `paths` has the path of each of `images`."""
    return render_template(
        "audit_page.html.jinja",
        title=f"Audit of {facts['data']}",
        facts=facts,
        plot=plot,
        format_group=format_group,
        encode_thumbnail=lambda path: encode_thumbnail(images, paths.get_loc(path)),
    )
