"""Every table and figure, the papers' protocols, and user-defined methods and tables."""

import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest
from PIL import Image

import redomain
from helpers import REPOSITORY, TINY_SETTINGS, run_in_process
from redomain import RedomainError
from redomain.config.settings import resolve_settings
from redomain.engine import model_io
from redomain.planning import table_specs
from redomain.planning.plan import Plan, collect_dependencies, list_input_jobs
from redomain.reporting.published import load_published_results

ALL_OUTPUTS = {"tables": "all", "figures": "all"}


@pytest.fixture(autouse=True)
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_all_tables_and_figures_build_from_runs(images):
    settings = (
        TINY_SETTINGS
        | ALL_OUTPUTS
        | {"data": images, "methods": "all", "targets": "red", "seeds": 0}
    )
    settings |= {"train.steps": 4, "train.validate_every": 0.5, "stage1.ipirm.steps": 5}
    settings |= {"stage1.htcl.round_epochs": 1, "stage1.htcl.generator_steps": 2}
    plan = run_in_process(settings)
    for name in plan.tables:
        assert "missing" not in redomain.table(name, settings=settings)
        assert pd.read_csv(f"results/{name}.csv")["mean"].between(0, 100).all()
    assert len(pd.read_csv("results/table1.csv")) == 20
    for name in plan.figures:
        assert len(Image.open(redomain.figure(name, settings=settings)).getcolors(2**24)) > 50
    page = redomain.write_report(settings=settings).read_text()
    assert page.count("<img") == len(plan.tables) + len(plan.figures) == 17
    assert "torch" in page and "train.steps" in page
    # The report omits figures that were generated with different settings.
    assert "Not drawn" in redomain.write_report(settings=settings | {"train.lr": 0.1}).read_text()


def test_paper_preset_plans_each_run_once_without_data_or_weights(tmp_path):
    plan = Plan(resolve_settings({"preset": "paper"} | ALL_OUTPUTS), fetch=False)
    models = {
        job: row
        for name in (*plan.tables, *plan.figures)
        for row in plan.get_rows(name)
        for job in collect_dependencies(
            list_input_jobs(table_specs.load_table_specs()[name], [row])
        )
        if job.step == "train"
    }
    counts = Counter((row.settings.protocol, row.data.name) for row in models.values())
    # On PACS, Tables 2 to 5 add 4, 8, 12 and 12 rows to Table 1's 20, and FVD has 10 + 4 + 4.
    assert counts == {
        ("htcl", "pacs"): 56 * 4 * 3,
        **{("htcl", name): 20 * 4 * 3 for name in ("vlcs", "office_home", "terra_incognita")},
        ("fvd", "pacs"): 18 * 4 * 5,
        **{("fvd", name): 4 * 4 * 5 for name in ("vlcs", "office_home")},
        ("fvd", "digits_dg"): 3 * 4 * 5,
    }
    assert list(tmp_path.iterdir()) == []
    listing = redomain.run(preset="paper", settings=ALL_OUTPUTS, dry_run=True)
    assert "1,972 of 1,972 trainings remain" in listing
    assert sum(map(int, re.findall(r"(?m) (\d+)$", listing))) == 1972


def test_tables_use_their_paper_protocol():
    def get_train_settings(preset, name, dataset):
        rows = Plan(resolve_settings({"preset": preset}), fetch=False).get_rows(name)
        return next(row.settings.train for row in rows if row.data.name == dataset)

    assert [
        get_train_settings("paper", "table1", dataset_name).swad_threshold
        for dataset_name in ("pacs", "vlcs")
    ] == [1.3, 1.2]
    assert get_train_settings("paper", "fvd_table2", "vlcs").backbone == "alexnet"
    digits = get_train_settings("paper", "fvd_table4", "digits_dg")
    assert (digits.backbone, digits.epochs, digits.lr, digits.selection) == (
        "digits_cnn",
        50,
        0.05,
        "last",
    )
    assert get_train_settings("laptop", "fvd_table5", "pacs") == get_train_settings(
        "laptop", "table1", "pacs"
    )
    assert resolve_settings({"protocol": "fvd", "train.steps": 9}).train.epochs is None


@pytest.mark.parametrize("name", table_specs.expand_all("table"))
def test_published_results_have_rows_and_consistent_means(name):
    rows = Plan(resolve_settings({"preset": "paper"}), fetch=False).get_rows(name)
    keys = {(row.data.name, row.method, row.labeller, row.spec.variant) for row in rows}
    assert load_published_results(name)
    for paper in load_published_results(name):
        assert not paper.key[1] or (paper.dataset, *paper.key) in keys
        if len(paper.targets) == 4:
            assert fmean(paper.targets.values()) == pytest.approx(paper.mean, abs=0.06)


def test_epochs_determine_step_count(prepared, split):
    model = redomain.train(prepared, "model", split, settings=TINY_SETTINGS | {"train.epochs": 3})
    assert model_io.read_header(model)["steps"] == 3 * (48 // 24)


def test_custom_method_table_and_sweep(images):
    Path("custom").mkdir()
    page = (REPOSITORY / "docs/extending.md").read_text()
    for name, text in re.findall(r"```\w+\n# (custom/\S+)\n(.*?)```", page, re.S):
        Path(name).write_text(text)
    settings = TINY_SETTINGS | {
        "tables": "shrinkage",
        "figures": "shrinkage_plot",
        "train.steps": 2,
    }
    text = redomain.run(images, targets="red", seeds=[0], settings=settings)
    assert re.search(r"shrink +given +weight=0.1 ", text)
    assert Path("results/shrinkage_plot.png").exists()

    def plan_dry_run():
        return redomain.run(images, targets="red", seeds=[0], settings=settings, dry_run=True)

    assert "0 of 3 trainings remain" in plan_dry_run()
    Path("custom/shrink.py").write_text(Path("custom/shrink.py").read_text() + "IS_EDITED = True\n")
    assert "2 of 3 trainings remain" in plan_dry_run()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.yaml", "rowz: [erm]", "Did you mean 'rows'"),
        ("t.yaml", "title: x", "no rows"),
        ("t.yaml", "rows: [corral]", "In t: Unknown method 'corral'"),
        ("t.yaml", "rows: [{name: x}]", "names no method"),
        ("t.yaml", "rows: [{method: erm, sweep: [1]}]", "must be settings"),
        ("t.yaml", "rows: [{method: erm, sweep: {train.l: [1]}}]", "Did you mean 'train.lr'"),
        ("t.yaml", "rows: [{method: erm, settings: {seeds: 4}}]", "row cannot set seeds"),
        (
            "t.yaml",
            "rows: [{method: erm, name: a}, {method: erm, name: a, settings: {train.lr: 1}}]",
            "two rows",
        ),
        ("t.yaml", "{rows: [erm], compare_with: coral}", "compare_with: Unknown labeller"),
        ("table1.yaml", "rows: [erm]", "name that is taken"),
        ("erm.py", "class ERM: pass", "name of another method"),
        ("a.py", "class A(:", r"a\.py, line 1"),
        ("a.py", "class A:\n def __init__(self, *, x=1): pass", "x needs a plain default"),
    ],
)
def test_invalid_custom_file_raises_descriptive_error(name, text, message):
    Path("custom").mkdir()
    Path("custom", name).write_text(text)
    with pytest.raises(RedomainError, match=message):
        redomain.run(
            methods=["erm", *["a"] * (name == "a.py")], settings={"tables": "all"}, dry_run=True
        )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_tables_compile(images, packages):
    redomain.download("demo")
    data = shutil.copytree(images, Path("50% of #1"))
    (data / "red").rename(data / '[é_$x^{~}\\&" 東京 ą]')
    redomain.table(settings={"data": data, "preset": "demo"})
    shutil.move("results/table1.tex", "results/own.tex")
    for name in ("table2", "table3", "table5", "fvd_table1"):
        redomain.table(name, settings={"preset": "demo"})
    inputs = "".join(rf"\input{{{file}}}\clearpage" for file in Path("results").glob("*.tex"))
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}"
    Path("all.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"], capture_output=True
    )
    assert result.returncode == 0, result.stdout[-1500:]


def test_clean_raises_error_if_data_is_not_downloaded():
    with pytest.raises(RedomainError, match="those of pacs are not in"):
        redomain.clean(settings={"preset": "paper"}, delete=True)


def test_custom_table_keeps_data_path_and_labeller_key_depends_on_image_size(images):
    Path("custom").mkdir()
    Path("custom/bright.py").write_text("def divide(sources): ...")
    Path("custom/mine.yaml").write_text(f"rows: [erm+bright]\ndata: [{images}]")
    small, large = (
        Plan(resolve_settings({"train.image_size": size}), False).get_rows("mine")[0]
        for size in (24, 64)
    )
    assert small.data.path == images
    assert small.runs[0].labels_job.output != large.runs[0].labels_job.output


def test_clean_keeps_referenced_labels_and_status_shows_multiline_error(images):
    file = redomain.labels(images, "results/labels/old-0123456789ab.parquet", "given")
    settings = TINY_SETTINGS | {
        "data": images,
        "methods": f"mmd+{file.absolute()}",
        "targets": "red",
    }
    assert redomain.clean(settings=settings, all_unused=True) == {}
    assert redomain.clean(settings=settings | {"methods": "mmd"}) == {}  # its origin is unknown
    assert list(redomain.clean(settings=settings | {"methods": "mmd"}, all_unused=True)) == [file]

    log = Plan(resolve_settings(settings), False).list_runs("table1")[0].train_job.log
    log.parent.mkdir(parents=True)
    log.write_text("Traceback\ntorch.AcceleratorError: CUDA error\nFor debugging, consider…\n")
    assert f"Failed: {log}\n    torch.AcceleratorError" in redomain.status(settings=settings)


def test_datasets_of_one_table_need_distinct_names(images):
    for parent in ("first", "second"):
        shutil.copytree(images, Path(parent, "shapes"))
    Path("custom").mkdir()
    Path("custom/both.yaml").write_text("{rows: [erm], data: [first/shapes, second/shapes]}")
    with pytest.raises(RedomainError, match="same name: first/shapes, second/shapes"):
        Plan(resolve_settings(TINY_SETTINGS), fetch=False).get_rows("both")
