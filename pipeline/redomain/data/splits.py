"""Assigns each image its role for one target and seed: train, val, test or unused."""

import hashlib

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from redomain.config.settings import Split
from redomain.errors import RedomainError

_LINK_COLUMNS = ("original_sha256", "group")  # images that share a value stay on one side


def assign_roles(
    samples: pd.DataFrame,
    is_target: np.ndarray,
    seed: int,
    split: Split,
    official: np.ndarray | None = None,
    is_benchmark: bool = False,
    is_withheld: np.ndarray | None = None,
) -> np.ndarray:
    """Return the role of each row of `samples`.

    Args:
        samples: Has `domain`, `class_name`, `group`, `sha256` and `original_sha256`.
        is_target: Marks the images of the held-out domain, or of the given test split.
        seed: Seeds the choice of validation images.
        split: The rule and the validation fraction.
        official: Marks the data's own validation images, if it has any.
        is_benchmark: Whether a standard split must stay as it is, duplicates included.
        is_withheld: Marks a given test split outside the target, which is unused.

    Raises:
        RedomainError: No image is left for training or for validation.
    """
    samples = samples.reset_index(drop=True).fillna({"domain": ""})
    is_withheld = np.zeros(len(samples), bool) if is_withheld is None else is_withheld
    is_source = ~(is_target | is_withheld)
    if is_benchmark and (split.rule == "domainbed" or official is not None):
        units, is_leak = np.arange(len(samples)), np.zeros(len(samples), bool)
    else:
        units = assign_split_units(samples, is_source)
        is_leak = find_leaking_samples(samples, ~is_source) & is_source

    is_scored = is_target
    if split.rule == "domainbed":
        held_out = np.zeros(len(samples), bool)
        held_out[~is_withheld] = _hold_out_domainbed(samples[~is_withheld], seed, split.val_share)
        is_scored = is_target & ~held_out
    if official is not None:
        held_out = official
    elif split.rule != "domainbed":
        held_out = _hold_out_stratified(samples[is_source & ~is_leak], units, seed, split.val_share)
    is_val = np.isin(units, units[held_out & is_source])
    roles = np.select([is_scored, ~is_source | is_leak, is_val], ["test", "unused", "val"], "train")

    for role, purpose in {"train": "training", "val": "validation"}.items():
        if role not in roles:
            remedy = f"Add images or groups, or change split.val_share ({split.val_share})"
            if is_withheld.any() or (official is not None and not is_benchmark):
                remedy = "Check the given splits, or ignore them with columns.split=none"
            if is_leak.any():
                remedy = (
                    f"{is_leak.sum():,} source images are copies of the target's, or share a group "
                    "with them. Remove the copies, or give different objects different groups"
                )
            if samples["original_sha256"].ne(samples["sha256"]).any():
                remedy += ". If similar images are not copies, set split.near_duplicates=false"
            raise RedomainError(f"In this split no image is left for {purpose}. {remedy}.")
    return roles


def count_duplicates(samples: pd.DataFrame, is_target: np.ndarray) -> dict[str, int]:
    """Count the duplicates in a split, by outcome. `samples` has each image's `role`."""
    originals, roles = samples["original_sha256"], samples["role"]
    is_source = roles.isin(["train", "val"])
    is_leaked = ((roles == "test") & originals.isin(originals[is_source])) | (
        (roles == "val") & originals.isin(originals[roles == "train"])
    )
    return {
        "excluded": int(((roles == "unused") & ~is_target).sum()),
        "grouped": int(samples[is_source].duplicated(["original_sha256", "role"]).sum()),
        "leaked": int(is_leaked.sum()),
    }


def find_leaking_samples(samples: pd.DataFrame, is_held_out: np.ndarray) -> np.ndarray:
    """Mark the held-out images, and all that a chain of copies and groups links to them."""
    units = assign_split_units(samples, np.ones(len(samples), bool))
    return np.isin(units, units[is_held_out])


def assign_split_units(samples: pd.DataFrame, is_included: np.ndarray) -> np.ndarray:
    """Return each image's unit: the index of a set of images that must have the same role.

    Copies and members of one `group` share a unit. An image outside `is_included` has its own.
    """
    rows, edges = pd.Series(range(len(samples)))[is_included], []
    for column in _LINK_COLUMNS:
        first_rows = rows.groupby(samples[column].to_numpy()[is_included]).transform("first")
        first_rows = first_rows.dropna()
        edges.append(np.stack([first_rows.index, first_rows.to_numpy(int)]))
    start, end = np.concatenate(edges, 1)
    graph = coo_array((np.ones(len(start)), (start, end)), (len(samples),) * 2)
    return connected_components(graph, directed=False)[1]


def _draw_permutation(count: int, *key: int | str) -> np.ndarray:
    """Draw a permutation with DomainBed's seeding and generator, whose stream NumPy has frozen."""
    seed = int(hashlib.md5(str(key).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31
    return np.random.RandomState(seed).permutation(count)


def _hold_out_domainbed(samples: pd.DataFrame, seed: int, fraction: float) -> np.ndarray:
    """Hold out a fraction of every domain, the target too."""
    held_out = np.zeros(len(samples), bool)
    for index, (_, rows) in enumerate(sorted(samples.groupby("domain").indices.items())):
        permutation = _draw_permutation(len(rows), seed, index)
        held_out[rows[permutation[: int(len(rows) * fraction)]]] = True
    return held_out


def _hold_out_stratified(
    sources: pd.DataFrame, units: np.ndarray, seed: int, fraction: float
) -> np.ndarray:
    """Hold out a fraction of each source domain and class, counted in units."""
    representatives = sources[~pd.Series(units[sources.index]).duplicated().to_numpy()]
    cells = representatives.groupby(["domain", "class_name"]).indices
    # Where every cell is tiny, a fraction of it would round to nothing.
    min_count = int(all(round(len(rows) * fraction) == 0 for rows in cells.values()))
    held_out = np.zeros(len(units), bool)
    for (domain, class_name), rows in cells.items():
        count = min(max(min_count, round(len(rows) * fraction)), len(rows) - 1)
        selected = rows[_draw_permutation(len(rows), seed, f"{domain}/{class_name}")[:count]]
        held_out[representatives.index[selected]] = True
    return held_out
