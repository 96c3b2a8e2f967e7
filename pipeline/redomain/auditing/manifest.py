"""Builds the manifest that a user reviews after an audit, and then trains on."""

import numpy as np
import pandas as pd

from redomain.auditing.checks import CheckResults
from redomain.auditing.inputs import select_user_metadata
from redomain.data.dataset import Dataset
from redomain.data.splits import assign_split_units


def build_manifest(dataset: Dataset, results: CheckResults, root: str) -> pd.DataFrame:
    """Return every sample with its labels, metadata and issue. Rows with an issue come first.

    Args:
        root: The directory that the paths of `dataset` are relative to, as seen from the manifest.
    """
    samples, facts, first_indices = dataset.samples, results.facts, results.first_indices
    units = assign_split_units(
        samples.assign(original_sha256=first_indices), np.ones(len(samples), bool)
    )
    paths, by_unit = f"{root}/" + samples["path"], samples.groupby(units)
    groups = by_unit["group"].transform("first")
    groups = groups.fillna("copies of " + by_unit["path"].transform("first"))
    groups = groups.where(samples["group"].notna() | by_unit["path"].transform("size").gt(1))
    suggestions = {
        suspect["path"]: suspect["suggested_class"]
        for suspect in facts["label_suspects"]
        if suspect["is_likely"]
    }
    is_copy = first_indices != np.arange(len(samples))
    issue_masks = {
        "wrong label": samples["path"].isin(suggestions),
        "outlier": samples["path"].isin([outlier["path"] for outlier in facts["outliers"]]),
        "duplicate": is_copy,
    }
    issue_indices = np.select(
        [np.asarray(mask, bool) for mask in issue_masks.values()], [0, 1, 2], 3
    )
    rows = pd.DataFrame(
        {
            "path": paths,
            "class_name": samples["class_name"],
            "issue": np.array([*issue_masks, ""])[issue_indices],
            "suggested_class": samples["path"].map(suggestions),
            "duplicate_of": paths.iloc[first_indices].set_axis(paths.index).where(is_copy),
            "domain": samples["domain"],
            "group": groups,
        }
    )
    if samples["domain"].isna().all():
        del rows["domain"]
    if not facts["classes"]:
        rows = rows.drop(columns=["class_name", "suggested_class"])
    metadata = select_user_metadata(dataset).drop(columns=list(rows), errors="ignore")
    return rows.join([metadata, results.domains]).iloc[issue_indices.argsort(kind="stable")]
