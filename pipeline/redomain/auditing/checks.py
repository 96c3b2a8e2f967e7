"""Runs the checks that need no model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from redomain.artifacts.header_types import JsonObject
from redomain.auditing.domains import find_domains, find_shortcut
from redomain.auditing.duplicates import describe_duplicates, find_duplicate_sets
from redomain.auditing.inputs import AuditInputs
from redomain.auditing.label_errors import find_label_suspects
from redomain.auditing.neighbours import find_neighbours
from redomain.auditing.outliers import NEIGHBOUR_COUNT, find_outliers
from redomain.data.unlabelled import NO_CLASS


@dataclass(frozen=True)
class CheckResults:
    """The `facts` for the JSON file, and the per-image results for the manifest."""

    facts: JsonObject
    domains: pd.DataFrame  # `found_domain`, and `shortcut_domain` if there is a shortcut
    first_indices: np.ndarray  # of each image's set of duplicates


def run_checks(inputs: AuditInputs) -> CheckResults:
    """Look for a shortcut, domains, duplicates, wrong labels and outliers."""
    neighbours = find_neighbours(inputs.embeddings, NEIGHBOUR_COUNT)
    suspects = find_label_suspects(inputs)
    wrong_paths = [suspect["path"] for suspect in suspects if suspect["is_likely"]]
    shortcut, shortcut_domains, is_minority = find_shortcut(
        inputs, pd.Index(inputs.paths).isin(wrong_paths)
    )
    # The features follow the shortcut too, so they misjudge the images that break it.
    minority_paths = set(inputs.paths[is_minority])
    for suspect in suspects:
        suspect["is_likely"] &= suspect["path"] not in minority_paths
    style, found_domains = find_domains(inputs)
    first_indices = find_duplicate_sets(inputs, neighbours)
    class_sizes = zip(inputs.class_names, np.bincount(inputs.classes).tolist(), strict=True)
    facts = {
        "images": len(inputs.paths),
        "classes": {name: size for name, size in class_sizes if name != NO_CLASS},
        "unreadable": inputs.dataset.skipped,
        "shortcut_found": shortcut["found"],
        "shortcut": shortcut,
        "style": style,
        **describe_duplicates(inputs, first_indices),
        "label_suspects": suspects,
        "outliers": find_outliers(inputs, neighbours),
    }
    domains = pd.DataFrame({"found_domain": found_domains, "shortcut_domain": shortcut_domains})
    return CheckResults(facts, domains.dropna(axis=1), first_indices)
