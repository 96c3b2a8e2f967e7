"""Assigns each image its role for one held-out domain and seed."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from redomain.artifacts import parquet
from redomain.artifacts.hashing import hash_file
from redomain.artifacts.header_types import SplitHeader, SplitProvenance
from redomain.artifacts.overwrite import Provenance, check_output_path, check_replaceable
from redomain.config.settings import Overrides
from redomain.data import official_splits
from redomain.data.dataset import Dataset, select_sources
from redomain.data.listing import TEST_TARGET
from redomain.data.scan import check_targets
from redomain.data.splits import assign_roles, assign_split_units, count_duplicates
from redomain.kinds import NonNegativeInt, coerce_value
from redomain.utils.filesystem import PathLike, open_scratch_directory
from redomain.utils.progress import log_warning


def split(
    data: PathLike,
    out: PathLike,
    target: str | None,
    seed: int = 0,
    settings: Overrides | None = None,
    folds: PathLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Write each image's role (train, val, test or unused) to the parquet file `out`.

    Args:
        target: The domain to hold out, or "test" for a given test split, which is never a source.
            With None, every domain is a source, and a given test split has the role test.
        seed: Seeds the choice of validation images, and later the training.
        folds: A labels file whose domains are the targets: fold_0, fold_1 and so on. The split
            records only which images are in `target`.

    Returns:
        `out`.

    Raises:
        RedomainError: `target` is unknown, no image is left for training or for validation, or
            `out` may not be replaced.
    """
    out, dataset = Path(out), Dataset(data, settings)
    seed = coerce_value("seed", seed, NonNegativeInt)
    split_settings = dataset.settings.split
    check_output_path(out, dataset.list_input_files(folds), ".parquet")
    provenance: SplitProvenance = {
        "target": target,
        "seed": seed,
        "settings": asdict(split_settings),
        "data_fingerprint": dataset.fingerprint,
        "folds_sha256": hash_file(Path(folds)) if folds and Path(folds).is_file() else None,
    }

    def read_provenance(file: Path) -> Provenance:
        rows, header = parquet.read_table(file, "split")
        # The header's `data_fingerprint` is optional. Without it, compare the rows' hashes.
        is_same_data = rows["sha256"].isin(dataset.samples["sha256"]).all()
        return {"data_fingerprint": dataset.fingerprint if is_same_data else None, **header}

    check_replaceable(out, provenance, overwrite, read_provenance)
    with open_scratch_directory(out) as scratch_directory:
        readable = dataset.drop_unreadable(scratch_directory)
        samples = readable.samples_with_originals
        domains = _read_folds(folds, samples) if folds else samples["domain"]
        is_test = readable.mark_split("test")
        is_target = domains.isin([] if target is None else [target]).to_numpy(bool)
        is_test_target = target in (None, TEST_TARGET) and is_test.any() and not is_target.any()
        if target is not None and not is_test_target:
            check_targets(data, [target], domains.dropna().unique(), bool(is_test.any()))
        dataset.log_summary()
        is_held_out = is_target | is_test
        is_given_val = _mark_given_validation(dataset, readable, is_held_out)
        is_benchmark, is_withheld = dataset.benchmark is not None, is_test & ~is_target
        roles = assign_roles(
            samples, is_target, seed, split_settings, is_given_val, is_benchmark, is_withheld
        )
        # A given test split is scored whole, under every rule.
        samples = samples.assign(role=np.where(is_test & is_test_target, "test", roles))
        counts = count_duplicates(samples, is_held_out)
        if counts["excluded"]:
            log_warning(
                f"{counts['excluded']:,} source images are unused: they are copies, "
                f"near-duplicates or group mates of {target or TEST_TARGET}'s"
            )
        kept_domains = select_sources(samples)["domain"].dropna()
        dropped_domains = set(samples["domain"][~is_held_out].dropna()) - set(kept_domains)
        fallback_rule = "stratified" if split_settings.rule == "official" else split_settings.rule
        header: SplitHeader = {
            **provenance,
            "rule": fallback_rule if is_given_val is None else "official",
            "val_share": split_settings.val_share,
            "near_duplicates": split_settings.near_duplicates,
            "skipped": readable.skipped,
            "duplicate_counts": counts,
            "dropped_domains": sorted(dropped_domains),
        }
        parquet.write_table(out, "split", samples.drop(columns="original_sha256"), header)
    return out


def _read_folds(labels: PathLike, samples: pd.DataFrame) -> pd.Series:
    """Return each sample's fold name. Copies and group members take the fold of the first one."""
    from redomain.data.labels_file import LabelsFile

    folds = "fold_" + LabelsFile(labels).join(samples)["domain"].astype(str)
    units = assign_split_units(samples, np.ones(len(samples), bool))
    return folds.groupby(units).transform("first")


def _mark_given_validation(
    dataset: Dataset, readable: Dataset, is_held_out: np.ndarray
) -> np.ndarray | None:
    """Mark the data's own validation images. A benchmark's apply only under the official rule."""
    paths, benchmark = readable.samples["path"], dataset.benchmark
    is_val = readable.mark_split("val")
    if benchmark and dataset.settings.split.rule == "official":
        if benchmark.lists:
            data_dir = dataset.settings.data_dir
            lists = official_splits.load_official_lists(benchmark, data_dir, dataset.path)
            return np.array(official_splits.mark_listed_paths(paths, lists))
        is_val = np.array(official_splits.mark_validation_directories(paths))
    return is_val if (is_val & ~is_held_out).any() else None
