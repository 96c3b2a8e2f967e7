"""Stage 1: divides the source images into domains."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from redomain.artifacts import feature_sample, job_keys, parquet
from redomain.artifacts.hashing import compute_digest, hash_file
from redomain.artifacts.header_types import CandidateRecord, LabelsHeader, Options, ShortcutFinding
from redomain.artifacts.overwrite import check_output_path, check_replaceable, write_output
from redomain.config import registry
from redomain.config.settings import Overrides, Settings, is_labels_file
from redomain.data.dataset import Dataset, compute_fingerprint, select_sources
from redomain.data.labels_file import LabelsFile, align_with_given
from redomain.data.splits import find_leaking_samples
from redomain.data.unlabelled import UnlabelledDataset, open_dataset
from redomain.errors import RedomainError, build_unknown_name_error, format_truncated_list
from redomain.kinds import NonNegativeInt, coerce_value
from redomain.labellers.components.random_state import preserve_generator_state
from redomain.labellers.division import Division, Sources
from redomain.utils.csv_writer import format_frame
from redomain.utils.filesystem import PathLike, get_relative_path, open_scratch_directory
from redomain.utils.progress import log_info

_LABELLERS_WITH_CLASSIFIER = ("style", "shortcut")  # whose files `assign` needs no images for
_LABELLERS_WITHOUT_CLASSES = ("style", "mmld", "random", "given", "oracle")


def labels(
    data: PathLike,
    out: PathLike,
    labeller: PathLike | None = None,
    domains: int | None = None,
    exclude: str | Sequence[str] = (),
    seed: int | None = None,
    split: PathLike | None = None,
    settings: Overrides | None = None,
    scratch: PathLike | None = None,
    overwrite: bool = False,
    ignore_classes: bool = False,
) -> Path:
    """Write a domain for each source image to `out`: parquet, or CSV if its name says so.

    With a `split`, the labeller learns from its training images and also labels its validation
    images. Without one it learns from every image outside the domains in `exclude`. The images
    need no classes: with `ignore_classes`, `data` is a directory of any layout, or a list of paths.
    """
    options = {"labeller": labeller, "domains": domains}
    dataset = open_dataset(data, settings, options, ignore_classes=ignore_classes)
    out, resolved = Path(out), dataset.settings
    labeller = resolved.labeller or "style"
    check_output_path(out, dataset.list_input_files(split), ".parquet", ".csv")
    excluded = [exclude] if isinstance(exclude, str) else exclude
    if split and excluded:
        raise RedomainError("A split already leaves its target out. Drop --exclude or --split.")
    roles, target, split_seed = None, None, 0
    if split:
        roles, split_header = dataset.read_split(split)
        target, split_seed = split_header["target"], split_header["seed"]
    seed = coerce_value("seed", split_seed if seed is None else seed, NonNegativeInt)
    fold = f" for {target}" if target else ""
    name = f"labels {Path(labeller).name}{fold}, seed {seed}"

    with open_scratch_directory(out, scratch) as scratch_directory, preserve_generator_state():
        if roles is None:
            readable = dataset.drop_unreadable(scratch_directory)
            rows, skipped = _select_sources_without(readable, excluded), readable.skipped
        else:
            rows, skipped = select_sources(roles), split_header["skipped"]
            rows = rows.assign(fitted=rows["role"] == "train").drop(columns="role")
        fingerprint, given_count = compute_fingerprint(rows), rows["domain"].nunique()
        if labeller == "given" and not given_count and not split:
            raise RedomainError(
                "The labeller `given` needs data with domains (domain/class/image). "
                "Choose another labeller, such as style."
            )
        _check_class_count(labeller, rows["class_name"].nunique(), dataset.path)
        load_metadata = cache(partial(_select_metadata, dataset, rows["path"]))
        metadata_fingerprint = (
            compute_digest(list(load_metadata()), compute_fingerprint(load_metadata()))
            if _reads_metadata(labeller)
            else None
        )
        job_key = job_keys.compute_labels_key(
            (fingerprint, dataset.decoder_digest),
            given_count,
            labeller,
            seed,
            resolved,
            True,
            metadata_fingerprint,
        )
        given = pd.factorize(rows["domain"], sort=True)[0] if given_count else None
        with suppress(RedomainError):
            if parquet.read_table(out, "labels")[1]["identity"] == job_key:
                log_info(f"{out} is up to date")
                return out

        provenance: LabelsHeader = {
            "labeller": Path(labeller).name,
            "seed": seed,
            "settings": describe_labeller(labeller, given_count, resolved),
            "data_fingerprint": fingerprint,
        }
        is_csv = out.suffix.lower() == ".csv"
        read_header = partial(parquet.read_header, kind="labels")
        check_replaceable(out, provenance, overwrite, None if is_csv else read_header)

        notes: list[str | None] = []

        def find_first_candidate() -> tuple[str, np.ndarray]:
            initial_labeller = (
                job_keys.get_initial_labeller(labeller, given_count, resolved) or "given"
            )
            first = _run_labeller(
                initial_labeller, replace(sources, name=f"{name}, {initial_labeller}")
            )
            notes.append(first.note)
            return initial_labeller, first.domains

        dataset.log_summary()
        classes, class_names = pd.factorize(rows["class_name"], sort=True)
        sources = Sources(
            classes=classes,
            given=given,
            fitted=rows["fitted"].to_numpy(bool, copy=True),
            domains=_get_domain_count(given_count, resolved),
            seed=seed,
            pixels=cache(
                lambda: dataset.load_pixels(
                    rows["path"], resolved.train.image_size, scratch_directory
                ).fit_preprocessing(rows["fitted"].to_numpy(bool))
            ),
            find_first_candidate=find_first_candidate,
            settings=resolved,
            name=name,
            job_key=job_key,
            scratch_directory=scratch_directory,
            load_metadata=load_metadata,
            shared_directory=Path(scratch) if scratch else None,
        )
        if is_labels_file(labeller):
            division = _adopt_labels(LabelsFile(labeller), roles, target)
        else:
            division = _run_labeller(labeller, sources)
        aligned_domains, changed_percent = align_with_given(division.domains, given)
        header: LabelsHeader = {
            "identity": job_key,
            **provenance,
            "preset": resolved.preset,
            "data": get_relative_path(dataset.path, out.parent),
            "candidates": _describe_candidates(division, sources.fitted),
            "changed_domain_percent": changed_percent,
            "note": next(filter(None, [division.note, *notes]), None),
            "skipped": skipped,
        }
        if division.shortcut:
            header["shortcut"] = finding = name_shortcut_classes(division.shortcut, class_names)
            header["note"] = header["note"] or format_shortcut(finding)
        elif is_labels_file(labeller) and (adopted := LabelsFile(labeller).header.get("shortcut")):
            header["shortcut"] = adopted
        table = rows.rename(columns={"domain": "given_domain"}).assign(domain=aligned_domains)
        columns = ["path", "class_name", "domain", "given_domain", "fitted", "sha256"]
        if isinstance(dataset, UnlabelledDataset):
            columns.remove("class_name")
            header["has_classes"] = False
        if is_csv:
            write_output(out, format_frame(table[columns]).encode(), provenance)
        else:
            metadata = feature_sample.pack_features(sources.figure_sample, division.features)
            if labeller in _LABELLERS_WITH_CLASSIFIER:
                metadata |= _fit_classifier(labeller, sources, aligned_domains)
            parquet.write_table(out, "labels", table[columns], header, metadata)
    if labeller != "given":
        log_info(f"{name}: {_format_summary(aligned_domains, header)}")
    return out


def describe_labeller(labeller: str, given_count: int, settings: Settings) -> Options:
    """Return the settings that shape the labels, for data with `given_count` domains."""
    options = job_keys.get_labeller_options(labeller, settings)
    if "weights" in options:
        options["weights"] = Path(options["weights"]).name
    if is_labels_file(labeller) and (file := Path(labeller)).is_file():
        options["sha256"] = hash_file(file)
    domain_count = _get_domain_count(given_count, settings)
    return options | {"domains": domain_count, "image_size": settings.train.image_size}


def _check_class_count(labeller: str, class_count: int, data: Path) -> None:
    if class_count < 2 and labeller not in _LABELLERS_WITHOUT_CLASSES:
        raise RedomainError(
            f"The labeller {labeller} needs two or more classes, which {data} lacks. "
            "Use style or mmld."
        )


def _fit_classifier(labeller: str, sources: Sources, domains: np.ndarray) -> dict[str, str]:
    """Return a classifier of `domains` as parquet metadata."""
    # Deferred, so that instant labellers do not import torch.
    from redomain.engine.feature_cache import FeatureCache
    from redomain.labellers.components.domain_classifier import DomainClassifier

    (source,) = job_keys.list_feature_sources("labels", labeller, sources.settings)
    return DomainClassifier.fit(
        FeatureCache(source, sources.settings),
        sources.pixels().select(sources.fitted),
        domains[sources.fitted],
    ).pack()


def _reads_metadata(labeller: str) -> bool:
    return not is_labels_file(labeller) and bool(
        registry.find_plugin("labeller", labeller).constants.get("READS_METADATA")
    )


def _select_metadata(dataset: Dataset, paths: pd.Series) -> pd.DataFrame:
    """Return the metadata and the column `domain` of the images at `paths`, in that order."""
    metadata = dataset.metadata.assign(domain=dataset.samples["domain"])
    return metadata.set_axis(dataset.samples["path"]).loc[paths].reset_index(drop=True)


def _get_domain_count(given_count: int, settings: Settings) -> int | None:
    return settings.domains or (given_count if given_count > 1 else None)


def _run_labeller(labeller: str, sources: Sources) -> Division:
    if labeller not in ("given", "shortcut") and sources.fitted.sum() < 2 * sources.count:
        raise RedomainError(
            f"{sources.fitted.sum()} images are too few for {sources.count} domains. "
            "Ask for fewer with --domains."
        )
    options = sources.settings.get_options("stage1", labeller)
    division: Division = registry.find_plugin("labeller", labeller).load()(sources, **options)
    return division


def _adopt_labels(
    labels_file: LabelsFile, roles: pd.DataFrame | None, target: str | None
) -> Division:
    if roles is None:
        raise RedomainError(
            f"--labeller={labels_file.file} requires --split. Without one, use the file as it is."
        )
    return Division(labels_file.get_source_domains(roles, target))


def _describe_candidates(division: Division, fitted: np.ndarray) -> list[CandidateRecord]:
    return [
        {
            "origin": candidate.origin,
            "H": candidate.H,
            "score": candidate.score,
            "sizes": np.unique(candidate.domains[fitted], return_counts=True)[1].tolist(),
            "chosen": candidate.domains is division.domains,
        }
        for candidate in division.candidates
    ]


def name_shortcut_classes(finding: ShortcutFinding, class_names: Sequence[str]) -> ShortcutFinding:
    """Return a labeller's `finding` with its `classes` keyed by name instead of index."""
    strengths = finding.get("classes", {}).items()
    return finding | {"classes": {class_names[int(index)]: value for index, value in strengths}}


def format_shortcut(finding: ShortcutFinding) -> str:
    """Describe a shortcut, and what correcting for it gains and costs."""
    if not finding["found"]:
        return "No shortcut was found."
    minority, majority = finding["minority_accuracy"], finding["majority_accuracy"]
    return (
        f"Found a shortcut of strength {finding['strength']:.2f}: the domains give away "
        f"{format_truncated_list(finding['classes'])}. On the {finding['minority_images']:,} "
        "images that break the pattern, correcting for it takes a linear head's held-out accuracy "
        f"from {minority['plain']:.0f}% to {minority['corrected']:.0f}%, and on the others from "
        f"{majority['plain']:.0f}% to {majority['corrected']:.0f}%."
    )


def _format_summary(domains: np.ndarray, header: LabelsHeader) -> str:
    parts = [f"domains of {', '.join(f'{size:,}' for size in np.bincount(domains))} images"]
    parts += [
        f"chose {candidate['origin']!r} of {len(header['candidates'])} candidates"
        + ("" if candidate["H"] is None else f", H = {candidate['H']:.2f}")
        for candidate in header["candidates"]
        if candidate["chosen"]
    ]
    if header["changed_domain_percent"] is not None:
        parts.append(f"{header['changed_domain_percent']:.1f}% changed domain")
    return "; ".join(parts) + (f". {header['note']}" if header["note"] else "")


def _select_sources_without(dataset: Dataset, exclude: Sequence[str]) -> pd.DataFrame:
    rows = dataset.samples
    names = list(rows["domain"].dropna().unique())
    for name in exclude:
        if not names:
            raise RedomainError(f"{dataset.path} has no domains to exclude. Drop --exclude.")
        if name not in names:
            raise build_unknown_name_error("domain", name, names)
    excluded = rows["domain"].isin(exclude) | dataset.mark_split("test")
    if excluded.all():
        raise RedomainError("--exclude leaves no images. Keep at least one domain.")
    # A copy or group mate of an excluded image gets a label, but must not shape the others'.
    fitted = (
        ~find_leaking_samples(dataset.samples_with_originals, excluded.to_numpy(bool))
        if excluded.any()
        else True
    )
    return rows.assign(fitted=fitted)[~excluded]
