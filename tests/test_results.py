"""The results page is consistent with docs/results/runs.csv."""

import pandas as pd
import pytest
from benchmarks import candidates, reruns, results

from helpers import read_parquet_header
from redomain.artifacts import parquet
from redomain.config.settings import resolve_settings
from redomain.data.benchmarks import BENCHMARKS
from redomain.reporting.notes import format_overrides
from redomain.reporting.runs_csv import COLUMNS

RUNS, CANDIDATES = results.DOCS_DIRECTORY / "runs.csv", results.DOCS_DIRECTORY / "candidates.csv"


def parse_markdown_cells(markdown):
    rows = [line.split("|")[1:-1] for line in markdown.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in rows[2:]]


def test_results_page_matches_runs_csv():
    text, runs = (results.DOCS_DIRECTORY / "README.md").read_text(), results.read_runs(RUNS)
    assert list(runs.columns) == COLUMNS
    tables = results.render_tables(runs, candidates.read(CANDIDATES, []))
    assert all(f"<!-- table {name} -->" in text for name in tables)
    assert results.insert_tables(text, tables) == text


def test_selector_settings_match_recorded_override_format():
    for row in (row for _, rows in results.TABLES.values() for row in rows if row.settings):
        settings = resolve_settings({"preset": row.preset} | dict([row.settings.split("=")]))
        assert format_overrides(settings, "pacs") == row.settings


def test_every_run_appears_in_a_table():
    runs = results.read_runs(RUNS)
    selectors = [row for _, rows in results.TABLES.values() for row in rows]
    selectors += [*reruns.REPRODUCTIONS, *reruns.CHOICES]
    shown = {selector[1:] for selector in selectors}
    assert set(runs[list(results.RowSelector._fields[1:])].itertuples(index=False)) <= shown


def test_means_use_complete_seeds_and_deduplicate_runs(tmp_path):
    def make_run(method, seed, target, accuracy):
        fields = {"dataset": "pacs", "preset": "laptop", "labeller": "given", "method": method}
        return fields | {"seed": seed, "target": target, "target_accuracy": accuracy}

    records = [
        make_run("fvd", 0, "photo", 99),
        *(
            make_run("erm", seed, target, 70 + 2 * seed)
            for seed in (0, 1)
            for target in results.TARGETS
        ),
        *(make_run("fvd", 0, target, 73) for target in results.TARGETS),
        make_run("fvd", 1, "sketch", 77),
        make_run("fvd", 1, "photo", 0) | {"settings": "train.steps=1"},
    ]
    pd.DataFrame(records, columns=COLUMNS).assign(train_seconds=90).to_csv(tmp_path / "runs.csv")
    lines = results.render_table(results.read_runs(tmp_path / "runs.csv"), "laptop").splitlines()
    cells = [cell.strip() for cell in lines[5].split("|")[1:-1]]
    assert cells == ["fvd", *["73.0 (n=1)"] * 3, "75.0 ± 2.8 (n=2)", "73.0 (n=1)", "+3.0", "1.5"]
    assert lines[-1] == "Not run yet: htcl+style, recommended."


def test_rerun_is_compared_with_published_row_of_same_protocol_and_backbone(tmp_path):
    fvd = {"dataset": "pacs", "preset": "paper", "protocol": "fvd", "backbone": "resnet18"}
    fvd |= {"method": "fvd", "labeller": "given", "target": "sketch", "seed": 0}
    fvd |= {"target_accuracy": 75, "dtype": "bfloat16"}
    htcl = fvd | {"protocol": "htcl", "backbone": "resnet50", "method": "htcl", "labeller": "htcl"}
    records = [
        fvd,
        *(htcl | {"target": target, "target_accuracy": 85} for target in results.TARGETS),
        *(htcl | {"seed": seed, "target_accuracy": 85 + 4 * seed} for seed in (1, 2, 3)),
        htcl | {"method": "recommended", "labeller": "given", "dtype": "float32"},
        fvd | {"method": "erm", "protocol": "htcl"},
        fvd | {"method": "erm", "settings": "train.backbone=alexnet"},
    ]
    pd.DataFrame(records, columns=COLUMNS).to_csv(tmp_path / "runs.csv")
    table = reruns.render_reproductions(results.read_runs(tmp_path / "runs.csv"))
    assert parse_markdown_cells(table) == [
        ["fvd, resnet18", "here", *["missing"] * 3, "75.0 (n=1)", ""],
        ["", "published, FVD's Table 1", "84.1", "81.6", "95.2", "80.8", "85.4"],
        ["", "difference", "", "", "", "-5.8", ""],
        ["htcl, resnet50", "here", *["85.0 (n=1)"] * 3, "89.0 ± 4.0", "86.0"],
        ["", "published, HTCL's Table 1", "89.7", "82.9", "97.5", "84.1", "88.6"],
        ["", "difference", "-4.7", "+2.1", "-12.5", "+4.9", "-2.6"],
        ["recommended, resnet50", "here (fp32)", *["missing"] * 3, "75.0 (n=1)", ""],
    ]
    assert table.endswith("Not run yet: erm.")


def test_variant_is_compared_with_erm_on_same_target():
    erm, fvd, *_ = reruns.CHOICES
    records = [(erm, "sketch", 70), (fvd, "sketch", 60), (erm, "cartoon", 75)]
    records.append((fvd, "cartoon", 72))
    runs = pd.DataFrame(
        selector._asdict()
        | {"target": target, "target_accuracy": score, "val_accuracy": score + 20}
        for selector, target, score in records
    ).assign(dataset="pacs", seed=0, dtype="bfloat16")
    assert parse_markdown_cells(reruns.render_choices(runs)) == [
        ["cartoon", "erm", "75.0", "", "95.0"],
        ["cartoon", "fvd", "72.0", "-3.0", "92.0"],
        ["sketch", "erm", "70.0", "", "90.0"],
        ["sketch", "fvd", "60.0", "-10.0", "80.0"],
    ]


def test_candidates_include_only_default_stage_1_settings(tmp_path):
    rows = pd.DataFrame({"path": list("abc"), "domain": 0, "given_domain": results.TARGETS[:3]})
    settings = resolve_settings({"preset": "paper"}).get_options("stage1", "htcl")
    candidate_records = [
        ("given", -0.301, False),
        ("generated", None, False),
        ("generated", -0.5, True),
    ]
    for seed, size in enumerate([224, 112]):
        header = {"seed": seed, "settings": settings | {"domains": 3, "image_size": size}}
        header |= {"labeller": "htcl", "changed_domain_percent": 12.34}
        header["candidates"] = [
            {"origin": origin, "H": h, "score": None, "sizes": [2, 1], "chosen": chosen}
            for origin, h, chosen in candidate_records
        ]
        parquet.write_table(
            tmp_path / f"labels/pacs-s{seed}-htcl-0.parquet", "labels", rows, header
        )
    listing = tmp_path / "candidates.csv"
    listing.write_text(",".join(candidates.COLUMNS))
    candidates.read(listing, [tmp_path]).to_csv(listing, index=False)
    assert parse_markdown_cells(candidates.table(candidates.read(listing, [tmp_path]))) == [
        ["sketch", "0", "-0.30", "no pairs", "-0.50", "3", "12.3%"]
    ]


def test_each_paper_preset_htcl_run_has_candidates():
    runs = results.read_runs(RUNS).query("preset == 'paper' and labeller == 'htcl'")
    candidate_counts = candidates.read(CANDIDATES, []).groupby(["target", "seed"]).size()
    assert [candidate_counts.get((run.target, run.seed)) for run in runs.itertuples()] == [5] * len(
        runs
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16 and float32"])
def test_fp32_training_times_are_marked(dtype):
    runs = results.read_runs(RUNS).assign(train_seconds=90)
    runs["dtype"] = runs["method"].map({"fvd": dtype}).fillna("bfloat16")
    lines = results.render_table(runs, "laptop").splitlines()[4:]
    assert [line.split("|")[-2].strip() for line in lines] == ["1.5", "1.5", "1.5 (fp32)", "1.5"]


@pytest.mark.parametrize("target", results.TARGETS)
def test_published_labels_cover_sources_and_exclude_target(target):
    file = results.DOCS_DIRECTORY / f"labels/pacs-without-{target}.parquet"
    sources = {k: v for k, v in BENCHMARKS["pacs"].images_per_domain.items() if k != target}
    assert pd.read_parquet(file)["given_domain"].value_counts().to_dict() == sources
    assert read_parquet_header(file)["labeller"] == "style"
