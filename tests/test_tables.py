import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from scipy.stats import ttest_1samp, ttest_rel

import redomain
from redomain.artifacts import headers
from redomain.artifacts.stored_predictions import encode_predictions
from redomain.config.settings import resolve_settings
from redomain.planning.plan import Plan
from redomain.reporting.result_files import is_current
from redomain.reporting.run_metrics import GROUP_METRICS
from redomain.reporting.staleness import compute_definition_digest
from redomain.reporting.tables import TableRenderer
from redomain.reporting.text_table import TextTable


@pytest.fixture(autouse=True)
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_scores(settings, table, get_accuracy, get_fields=lambda run: {}, **extra):
    """Write synthetic scores, skipping runs for which `get_accuracy` returns None."""
    Path("results/scores").mkdir(parents=True, exist_ok=True)
    for run in Plan(resolve_settings(settings), fetch=False).list_runs(table):
        scores = {key: vars(run)[key] for key in ("method", "labeller", "target", "seed")}
        scores |= {"target_accuracy": get_accuracy(run), "skipped": {}, "versions": {}}
        scores |= {"split": {"rule": "stratified", "val_share": 0.2}, "dtype": "bfloat16"}
        scores |= {"images": 14, "accuracy": get_accuracy(run), "accuracy_by_domain": {}}
        scores |= {"worst_domain": None, "worst_domain_accuracy": None, "confusion": {}}
        scores |= {"val_accuracy": 90.0, "steps": 4, "train_seconds": 1.0, "idle_steps": {}}
        scores |= {"balanced_accuracy": get_accuracy(run), "accuracy_by_class": {}}
        scores["changed_domain_percent"] = 0.0 if run.labeller == "given" else 10.0 * (run.seed + 1)
        scores |= get_fields(run)
        if get_accuracy(run) is not None:
            Path(run.evaluate_job.output).write_text(
                json.dumps(headers.add_format_fields("scores", scores) | extra)
            )


@pytest.fixture
def settings(images):
    return {
        "preset": "demo",
        "data": images,
        "methods": "erm",
        "targets": "blue,red",
        "seeds": "0,1",
    }


def test_mean_and_std_are_computed_over_seeds(settings):
    accuracies = {("blue", 0): 70.0, ("blue", 1): 74.0, ("red", 0): 90.0, ("red", 1): 82.0}
    settings["train.steps"] = 4
    write_scores(settings, "table1", lambda run: accuracies[run.target, run.seed])
    text = redomain.table(settings=settings)
    row = pd.read_csv("results/table1.csv").iloc[0]
    assert row[["blue_mean", "blue_std", "red_mean", "mean", "std", "n"]].tolist() == pytest.approx(
        [72, 8**0.5, 86, 79, 2**0.5, 2], abs=1e-4
    )
    assert "72.0 ± 2.8  86.0 ± 5.7  79.0 ± 1.4" in text
    assert "Preset demo, but train.steps=4" in text
    assert pd.read_csv("results/runs.csv")["target_accuracy"].tolist() == list(accuracies.values())


def test_missing_runs_are_marked_and_do_not_skew_mean(settings):
    accuracies = {("blue", 0): 70.0, ("blue", 1): 10.0, ("red", 0): 90.0}
    write_scores(settings, "table1", lambda run: accuracies.get((run.target, run.seed)))
    text = redomain.table(settings=settings | {"methods": "erm,fvd"})
    assert "90.0 (n=1)  80.0 (n=1)" in text
    assert "Incomplete: 5 of 8 runs are missing" in text
    assert pd.read_csv("results/table1.csv")["missing"].tolist() == [1, 4]


def test_mixed_precision_across_runs_is_noted(settings):
    write_scores(settings, "table1", lambda run: 70.0)
    assert "precision" not in redomain.table(settings=settings)
    write_scores(
        settings | {"targets": "red", "seeds": "1"}, "table1", lambda run: 70.0, dtype="float32"
    )
    assert "precision: 3 in bfloat16, 1 in float32." in redomain.table(settings=settings)


def test_table4_reports_gain_and_changed_domain_percent(settings):
    write_scores(settings, "table4", lambda run: 80.0 + (run.labeller == "htcl") * (1 + run.seed))
    redomain.table("table4", settings=settings)
    table = pd.read_csv("results/table4.csv")
    assert table["method"].unique().tolist() == ["erm", "groupdro", "coral", "mmd", "mtl"]
    assert table["labeller"][1:5].tolist() == ["given", "htcl", "style", "random"]
    assert table["changed_domain_percent"][1:].tolist() == [0, 15, 15, 15] * 4
    assert table["gain"].dropna().tolist() == [1.5, 0, 0] * 4


def test_inactive_loss_term_is_noted(settings):
    write_scores(settings, "table1", lambda run: 50.0, idle_steps={"alignment": 4})
    assert "alignment term of erm+given found no pairs" in redomain.table(settings=settings)


def test_newer_scores_format_is_rejected(settings):
    write_scores(settings, "table1", lambda run: 50.0, format_version=99)
    with pytest.raises(redomain.RedomainError, match="newer redomain"):
        redomain.table(settings=settings)


def test_special_characters_in_names_are_escaped(settings, images):
    data = shutil.copytree(images, Path("data"))
    (data / "red").rename(data / "=1|<b>_$x")
    settings |= {"data": data, "targets": ["=1|<b>_$x"]}
    write_scores(settings, "table1", lambda run: 50.0)
    redomain.table(settings=settings)
    assert ",'=1|<b>_$x," in Path("results/runs.csv").read_text()
    assert r"=1\|\<b\>\_\$x" in Path("results/table1.md").read_text()
    assert r"=1\textbar{}\textless{}b\textgreater{}\_\$x" in Path("results/table1.tex").read_text()


def test_difference_from_erm_is_paired_by_seed(settings):
    erm, fvd = [60.0, 70.0, 80.0], [61.0, 72.5, 82.0]
    settings |= {"methods": "fvd,erm", "seeds": "0,1,2"}
    write_scores(settings, "table1", lambda run: (erm if run.method == "erm" else fvd)[run.seed])
    assert "+1.8 [-0.1, +3.7]" in redomain.table(settings=settings)
    row = pd.read_csv("results/table1.csv").iloc[0]
    expected = ttest_rel(fvd, erm).confidence_interval()
    assert row[["vs_erm_low", "vs_erm_high"]].tolist() == pytest.approx(expected, abs=1e-4)


def render_table(settings, name, get_accuracy):
    """Render a table without downloading the data, unlike `redomain.table`."""
    write_scores(settings, name, get_accuracy)
    for file, text in (
        TableRenderer(name, Plan(resolve_settings(settings), False).get_rows(name))
        .render_files()
        .items()
    ):
        file.write_text(text)
    return pd.read_csv(f"results/{name}.csv"), Path(f"results/{name}.md").read_text()


def test_table1_has_four_datasets_average_and_published_results():
    settings = {"preset": "paper", "methods": "erm,htcl"}
    table, markdown = render_table(
        settings, "table1", lambda run: 90.0 if "pacs" in run.train_job.output else 50.0
    )
    htcl = table[table["method"] == "htcl"].set_index("dataset")
    assert htcl["mean"].to_dict() == {
        "pacs": 90,
        "vlcs": 50,
        "office_home": 50,
        "terra_incognita": 50,
        "average": 60,
    }
    assert htcl["published"][:4].tolist() == [88.6, 77.6, 71.3, 50.9]
    assert htcl.loc["pacs", ["sketch_published", "published_selection"]].tolist() == [84.1, "SWAD"]
    assert "Published figures for vlcs, not measured here" in markdown
    latex = Path("results/table1.tex").read_text()
    assert latex.count(r"\begin{table}") == 1
    assert r"method & labeller & pacs & vlcs & office\_home & terra\_incognita & average" in latex

    table, _ = render_table(settings | {"targets": "sketch"}, "table1", lambda run: 90.0)
    assert table["published"].fillna(0).tolist() == [0, 84.1]  # never a mean of other targets


def test_baseline_is_per_backbone_and_published_only_rows_have_no_mean():
    def get_accuracy(run):
        return len(run.train_job.settings.train.backbone) + 10.0 * (run.method == "fvd")

    table, _ = render_table({"preset": "paper"}, "fvd_table1", get_accuracy)
    assert table["vs_erm"].dropna().tolist() == [0] * 4 + [10] * 3
    jigen, dger = (table[table["method"] == method] for method in ("jigen", "DGER"))
    assert jigen["published"].tolist() == [73.38, 80.51]
    assert jigen["mean"].notna().all()
    assert dger["published"].tolist() == [75.67, 81.38, 85.34]
    assert dger["mean"].isna().all()


ACCURACIES = {"erm": [60.0, 70.0, 80.0], "coral": [70.0, 80.5, 90.0], "fvd": [61.5, 72.5, 82.0]}


@pytest.fixture
def three_methods(settings):
    settings |= {"methods": "erm,coral,fvd", "seeds": "0,1,2"}
    write_scores(settings, "table1", lambda run: ACCURACIES[run.method][run.seed])
    return settings


def test_corrected_interval_is_bonferroni_and_undecided_rows_are_named(three_methods):
    text = redomain.table(settings=three_methods)
    row = pd.read_csv("results/table1.csv").iloc[2]
    expected = ttest_rel(ACCURACIES["fvd"], ACCURACIES["erm"]).confidence_interval(1 - 0.05 / 2)
    actual = row[["vs_erm_corrected_low", "vs_erm_corrected_high"]].tolist()
    assert actual == pytest.approx(expected, abs=1e-4)
    assert "Too few seeds" not in text
    text = redomain.table(settings=three_methods | {"seeds": "0,1"})
    assert "Too few seeds to tell fvd+given from erm: the corrected interval includes 0." in text
    text = redomain.table(settings=three_methods | {"seeds": "0"})
    assert "Too few seeds to tell any row from erm: an interval needs at least 2." in text


@pytest.mark.parametrize(
    ("baseline", "name"), [("CORAL", "coral"), ("coral + given", "coral+given")]
)
def test_baseline_names_the_compared_row(three_methods, baseline, name):
    assert f"vs {name}" in redomain.table(settings=three_methods | {"baseline": baseline})
    gains = pd.read_csv("results/table1.csv")[f"vs_{name}"]
    assert gains.fillna(0).tolist() == pytest.approx([-10.1667, 0, -8.1667])


def test_absent_baseline_is_noted_and_unknown_baseline_is_rejected(three_methods):
    text = redomain.table(settings=three_methods | {"baseline": "coral+style"})
    assert "the baseline coral+style is none of these: erm+given; coral+given" in text
    with pytest.raises(redomain.RedomainError, match=r"baseline.*Did you mean 'coral'"):
        redomain.table(settings=three_methods | {"baseline": "corral"})


def test_latex_has_one_labelled_table_with_best_values_in_bold(three_methods):
    redomain.table(settings=three_methods)
    latex = Path("results/table1.tex").read_text()
    assert latex.count(r"\begin{table}") == latex.count(r"\label{tab:table1}") == 1
    (bold_line,) = (line for line in latex.splitlines() if "textbf" in line)
    assert bold_line.startswith("coral")
    assert bold_line.count(r"\textbf{80.2 $\pm$ 10.0}") == 3


def test_imbalance_adds_balanced_accuracy_and_names_weakest_class(settings):
    write_scores(settings, "table1", lambda run: 78.6)
    assert "balanced" not in redomain.table(settings=settings)
    by_class = {"bar": 0.0, "disc": 88.8, "ring": 88.8}
    write_scores(
        settings, "table1", lambda run: 78.6, balanced_accuracy=59.2, accuracy_by_class=by_class
    )
    text = redomain.table(settings=settings)
    assert "78.6 ± 0.0  59.2 ± 0.0" in text
    assert "accuracy 78.6 but balanced accuracy 59.2, and the class bar scores 0.0" in text


def test_report_opens_with_findings_and_follows_presentation_settings(three_methods):
    write_scores(
        three_methods,
        "table1",
        lambda run: ACCURACIES[run.method][run.seed],
        lambda run: {"accuracy_by_class": {"<b>": 10.0 + run.seed + 20 * (run.target == "red")}},
        device="cpu",
    )
    page = redomain.write_report(settings=three_methods).read_text()
    opening = page[: page.index("<nav>")]
    assert "coral+given has the highest mean accuracy: 80.2%. Better than erm: coral" in opening
    assert '<th class="number">&lt;b&gt;</th>' in page
    assert '<td class="number">21.0</td>' in page
    for changes in ({}, {"baseline": "fvd"}, {"metric": "balanced_accuracy"}):
        plan = Plan(resolve_settings(three_methods | changes), fetch=False)
        assert is_current(plan, "report") == (not changes)


def test_sweeps_and_metrics_json_show_validation_accuracy_first(settings):
    Path("custom").mkdir()
    Path("custom/rates.yaml").write_text("rows: [{method: erm, sweep: {train.lr: [1, 2]}}]")
    write_scores(settings, "rates", lambda run: 50.0)
    header = redomain.table("rates", settings=settings).splitlines()[2]
    assert header.split()[3:5] == ["validation", "blue"]
    metrics = json.loads(Path("results/metrics.json").read_text())["rates"]
    assert list(metrics["shapes erm+given, train.lr=1"].items()) == [
        ("val_accuracy", 90),
        ("target_accuracy", 50),
    ]


def test_group_table_reports_group_metrics_and_paired_gains(settings):
    Path("custom").mkdir()
    Path("custom/groups.yaml").write_text("{rows: [erm, coral], group_metrics: true}")
    settings |= {"targets": "red", "seeds": "0,1,2"}
    hit_counts = {"erm": [2, 3, 4], "coral": [7, 8, 10]}  # of the 10 images of (a, rare)

    def get_fields(run):
        columns = {"class_name": ["a"] * 12 + ["b"] * 2}
        columns["attribute"] = ["rare"] * 10 + ["usual"] * 3 + ["rare"]
        training_columns = {"class_name": ["a", "b"], "attribute": ["usual", "usual"]}
        hit_count = hit_counts[run.method][run.seed]
        predictions = ["a"] * hit_count + ["b"] * (10 - hit_count) + list("abbb")
        return {"predictions": encode_predictions(predictions, columns, training_columns)}

    write_scores(settings, "groups", lambda run: 50.0, get_fields)
    text = redomain.table("groups", settings=settings)
    erm, coral = (row for _, row in pd.read_csv("results/groups.csv").iterrows())
    assert erm[list(GROUP_METRICS)].tolist() == [65, 75, 70, 30]
    interval = erm[["minority_accuracy_low", "minority_accuracy_high"]].tolist()
    assert interval == pytest.approx(ttest_1samp([60, 65, 70], 0).confidence_interval(), abs=1e-4)
    assert coral["minority_accuracy_high"] == 100
    gain = ttest_rel([85, 90, 100], [60, 65, 70]).confidence_interval()
    for column in ("vs_erm", "minority_accuracy_vs_erm"):
        assert coral[[f"{column}_low", f"{column}_high"]].tolist() == pytest.approx(gain, abs=1e-4)
    assert "65.0 [52.6, 77.4]" in text
    assert "+26.7 [+19.5, +33.8]" in text
    # With the class alone there is no minority, so the worst group is compared.
    assert "worst-group" in redomain.table("groups", settings=settings | {"group_by": "class_name"})


def test_cells_stay_text_in_plain_and_markdown_tables():
    rows = [["name", "value"], ["007", "1e3"], ["\x01", "\x1b[2J"], ["a\nb", "\\|"]]
    table = TextTable("title", rows, 1, [])
    assert [line.split() for line in table.to_text().splitlines()[3:]] == [
        ["007", "1e3"],
        [r"\x01", r"\x1b[2J"],
        [r"a\nb", r"\|"],
    ]
    assert table.to_markdown().split()[-2] == r"\\\|"


def test_method_that_departs_from_the_protocol_is_noted(settings):
    assert "\ndiwa: " not in redomain.table(settings=settings)
    assert "\ndiwa: It divides the steps" in redomain.table(settings=settings | {"methods": "diwa"})


def test_like_may_name_a_later_table_that_also_inherits(settings):
    Path("custom").mkdir()
    Path("custom/settings.yaml").write_text("like: second")  # also a heading of the report
    Path("custom/second.yaml").write_text("like: third")
    Path("custom/third.yaml").write_text("{like: table1, title: Inherited}")
    page = redomain.write_report(settings=settings | {"tables": "settings"}).read_text()
    assert "<h3>Inherited (shapes)</h3>" in page
    assert "<h3>Preset demo</h3>" in page
    Path("custom/third.yaml").write_text("like: settings")
    with pytest.raises(redomain.RedomainError, match="Unknown `like` table"):
        redomain.table(settings=settings)


@pytest.mark.parametrize(
    ("changes", "is_equal"),
    [
        ({"metric": "macro_f1"}, False),
        ({"baseline": "coral"}, False),
        ({"group_by": "domain"}, False),
        ({"stage2.mmd.weight": 3}, False),  # no job reads it, but the notes list it
        ({"compute.threads": 3}, True),
    ],
)
def test_definition_digest_covers_the_settings_that_a_table_shows(settings, changes, is_equal):
    def compute_digest(values):
        return compute_definition_digest(Plan(resolve_settings(values), fetch=False), "table1")

    assert (compute_digest(settings) == compute_digest(settings | changes)) == is_equal
