"""python -m benchmarks.labellers PACS_DIRECTORY [PART]...

Measures how accurately and how fast the labellers recover domains whose labels are withheld.
"""

import subprocess
import sys
import tempfile
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer
from sklearn.metrics import normalized_mutual_info_score as nmi

import redomain
from benchmarks.shifts import COLLECTIONS, HELD_OUT, generate_collection
from redomain.config import registry
from redomain.data.scan import scan_data

Part = StrEnum("Part", ["pacs", "photos", "rivals"])


def hide_domains(data: Path, output_directory: Path, excluded_domain: str | None = None) -> Path:
    """Symlink the images of `data` as class/image under `output_directory`, and return it.

    Each file name contains the true domain, for scoring.
    """
    for sample in scan_data(data).samples:
        if sample.domain != excluded_domain:
            link = (
                output_directory
                / sample.class_name
                / f"{sample.sha256[:8]} {sample.domain} {Path(sample.path).name}"
            )
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(data.absolute() / sample.path)
    return output_directory


def run_labeller(data: Path, output_file: Path, *options: object) -> tuple[pd.DataFrame, float]:
    """Run `redomain labels`. Return its rows with a `truth` column, and the wall-clock seconds."""
    command = [sys.executable, "-m", "redomain", "labels", data, "--out", output_file, *options]
    start_time = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    seconds, rows = time.perf_counter() - start_time, pd.read_parquet(output_file)
    rows["truth"] = rows["given_domain"].fillna(rows["path"].str.split(" ").str[1])
    return rows, seconds


def format_result(name: str, rows: pd.DataFrame, seconds: float) -> str:
    """Format the time, and the NMI of the labels with the true domains and with the classes."""
    domain_nmi, class_nmi = (
        nmi(rows[column], rows["domain"]) for column in ("truth", "class_name")
    )
    return (
        f"  {name:<38} {len(rows):>5,} images {seconds:4.0f} s   "
        f"NMI with the domains {domain_nmi:.3f}, with the classes {class_nmi:.3f}"
    )


def main(pacs: Path, parts: Annotated[list[Part] | None, typer.Argument()] = None) -> None:
    """Benchmark the labellers on PACS and on altered copies of its photos."""
    parts = parts or list(Part)
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as directory:
        scratch_directory = Path(directory)
        labels_file = scratch_directory / "labels"
        if Part.pacs in parts:
            print("style on PACS's source sets, with K = 3")
            for target in scan_data(pacs).samples_by_domain:
                unlabelled = hide_domains(pacs, scratch_directory / target, excluded_domain=target)
                first_result, second_result = (
                    run_labeller(unlabelled, labels_file, "--domains=3", f"--seed={seed}")
                    for seed in (0, 1)
                )
                agreement = nmi(first_result[0]["domain"], second_result[0]["domain"])
                line = format_result(f"without {target}", *first_result)
                print(f"{line}, between seeds {agreement:.3f}")
        if Part.photos in parts:
            print("style on altered photos, with the true K and then with none")
            for name, domains in (COLLECTIONS | HELD_OUT).items():
                collection = generate_collection(
                    pacs / "photo", name, scratch_directory / "collections" / name
                )
                unlabelled = hide_domains(collection, scratch_directory / name)
                domain_count = run_labeller(unlabelled, labels_file)[0]["domain"].nunique()
                line = f"  {name}"
                if len(domains) > 1:
                    rows, seconds = run_labeller(
                        unlabelled, labels_file, f"--domains={len(domains)}"
                    )
                    line = format_result(name, rows, seconds)
                print(f"{line}; has {len(domains)} domains, finds {domain_count}")
        if Part.rivals in parts:
            print("Every labeller on PACS without sketch, in the laptop preset")
            files = []
            for name in registry.list_plugins("labeller"):
                files.append(scratch_directory / name)
                rows, seconds = run_labeller(
                    pacs, files[-1], f"--labeller={name}", "--exclude=sketch"
                )
                print(format_result(name, rows, seconds))
            scores = redomain.heterogeneity(files, pacs)
            print(scores.assign(labels=scores["labels"].map(lambda path: Path(path).name)).round(3))


if __name__ == "__main__":
    typer.run(main)
