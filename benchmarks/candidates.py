"""The candidate partitions of HTCL's stage 1, under the `paper` preset."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.measured import TARGETS, render_markdown
from redomain.config.settings import resolve_settings
from redomain.data.labels_file import LabelsFile

_RUN_KEY = ["target", "seed"]
COLUMNS = [*_RUN_KEY, "candidate", "origin", "H", "sizes", "chosen", "changed_domain_percent"]


def read(csv_file: Path, result_directories: list[Path]) -> pd.DataFrame:
    """Return the candidates in `csv_file`, updated from the labels in `result_directories`."""
    files = sorted(
        file
        for directory in result_directories
        for file in directory.glob("labels/pacs-*-htcl-*.parquet")
    )
    existing_records = pd.read_csv(csv_file).to_dict("records")
    new_records = (
        candidate for file in files for candidate in _extract_candidates(LabelsFile(file))
    )
    candidates, key = (
        pd.DataFrame([*existing_records, *new_records], columns=COLUMNS),
        [*_RUN_KEY, "candidate"],
    )
    return candidates.drop_duplicates(key, keep="last").sort_values(key)


def _extract_candidates(labels: LabelsFile) -> Iterator[dict[str, object]]:
    """Yield a record per candidate, or none if `labels` was not fitted with the paper settings."""
    paper_settings, header = resolve_settings({"preset": "paper"}), labels.header
    expected_options = paper_settings.get_options("stage1", "htcl") | {
        "image_size": paper_settings.train.image_size
    }
    if header["settings"] != expected_options | {"domains": len(TARGETS) - 1}:
        return
    (target,) = set(TARGETS) - set(labels.rows["given_domain"])
    for number, candidate in enumerate(header["candidates"], 1):
        yield candidate | {
            "target": target,
            "seed": header["seed"],
            "candidate": number,
            "H": candidate["H"] and round(candidate["H"], 4),
            "sizes": " ".join(map(str, candidate["sizes"])),
            "changed_domain_percent": header["changed_domain_percent"]
            if candidate["chosen"]
            else None,
        }


def table(candidates: pd.DataFrame) -> str:
    """Render each run's candidates and their heterogeneity H as a Markdown table."""
    origins = candidates.drop_duplicates("candidate").set_index("candidate")["origin"]
    headings = [f"{number}: {origin}" for number, origin in origins.items()]
    rows = [["target", "seed", *headings, "chosen", "changed domain"]]
    for (target, seed), run in candidates.groupby(_RUN_KEY):
        (chosen,) = run[run["chosen"]].itertuples()
        scores = ["no pairs" if pd.isna(score) else f"{score:.2f}" for score in run["H"]]
        changed_percent = f"{chosen.changed_domain_percent:.1f}%"
        rows.append([target, str(seed), *scores, str(chosen.candidate), changed_percent])
    return render_markdown("paper preset, H of each candidate", [], rows, [])
