"""t-SNE of the labellers' features (HTCL's Figure 3) and of the models' (FVD's Figure 3)."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from redomain.artifacts import feature_sample, parquet
from redomain.planning.plan import Row
from redomain.planning.table_specs import TableSpec
from redomain.reporting.figures.canvas import create_panels, get_colours, hide_axes
from redomain.reporting.figures.features import compute_run_features
from redomain.reporting.figures.tsne import compute_tsne

_MAX_POINTS = 1200
_MAX_LEGEND_ENTRIES = 12


def draw_labeller_features(spec: TableSpec, rows: list[Row]) -> Figure:
    """Plot the features stored with each row's first labels file, by class and by new domain."""
    feature_sets = {}
    for row in rows:
        file = row.runs[0].labels_job.output_file
        indices, features = feature_sample.unpack_features(file)
        labels = parquet.read_table(file, "labels")[0].iloc[indices]
        groupings = {"class": labels["class_name"], "new domain": labels["domain"]}
        feature_sets[" ".join(row.key[1:]).strip()] = features, groupings
    return _draw_embeddings(feature_sets)


def draw_model_features(spec: TableSpec, rows: list[Row]) -> Figure:
    """Plot each row's first model's validation and test features, by class and by domain."""
    feature_sets = {}
    for row in rows:
        samples, features, _ = compute_run_features(row, ["val", "test"], _MAX_POINTS)
        domains = samples["domain"].fillna("sources")
        domains = domains.where(samples["role"] != "test", f"{row.targets[0]} (unseen)")
        method, labeller, variant = row.key
        name = f"{method}{f'+{labeller}' * (labeller != 'given')} {variant}".strip()
        feature_sets[name] = features, {"class": samples["class_name"], "domain": domains}
    return _draw_embeddings(feature_sets)


def _draw_embeddings(feature_sets: dict[str, tuple[np.ndarray, dict[str, pd.Series]]]) -> Figure:
    """Draw one column per feature set, with one panel for each of its two groupings."""
    figure, grid = create_panels(2, len(feature_sets), (3.9, 3.3))
    for (name, (features, groupings)), axes_column in zip(
        feature_sets.items(), grid.T, strict=True
    ):
        points = compute_tsne(features)
        for (grouping, values), axes in zip(groupings.items(), axes_column, strict=True):
            codes, group_names = pd.factorize(values, sort=True)
            palette = get_colours(len(group_names))
            axes.scatter(*points.T, s=7, c=[palette[code] for code in codes], lw=0)
            hide_axes(axes, f"{name}, by {grouping}")
            if axes in grid[:, -1] and len(group_names) <= _MAX_LEGEND_ENTRIES:
                handles = [axes.scatter([], [], 16, color=colour) for colour in palette]
                axes.legend(
                    handles, map(str, group_names), loc="center left", bbox_to_anchor=(1, 0.5)
                )
    return figure
