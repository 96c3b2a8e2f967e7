"""End-to-end workflow tests with Snakemake and DVC."""

import os
import re
import shutil
import signal
from functools import partial

import pandas as pd
import pytest
import yaml

import redomain
from helpers import (
    REPOSITORY,
    RUN,
    TINY_SETTINGS,
    create_clone,
    have_equal_weights,
    make_images,
    read_table,
    wait_for_checkpoint,
    wait_until_stopped,
)

TABLE1 = ("snakemake", "--cores", "8", "results/table1.csv")
RESULTS = ("splits", "labels", "models", "scores")


def test_dvc_and_additional_table_reuse_snakemake_results(tmp_path):
    clone = create_clone(tmp_path / "clone", methods=["coral+style", "htcl"])
    clone.run(*TABLE1)
    initial_mtimes = clone.get_result_mtimes(*RESULTS)
    assert read_table(clone)["labeller"].tolist() == ["style", "htcl"]

    assert "rule train" not in clone.run("dvc", "repro")
    assert clone.get_result_mtimes(*RESULTS).keys() == initial_mtimes.keys()
    tracked = yaml.safe_load((clone.directory / "dvc.lock").read_text())["stages"].values()
    outputs = {out["path"] for stage in tracked for out in stage.get("outs", [])}
    assert {f"results/{name}" for name in (*RESULTS, "table1.csv")} <= outputs
    assert not [path for path in outputs if "prepared" in path or "checkpoints" in path]

    (clone.directory / "custom").mkdir()
    (clone.directory / "custom/mine.yaml").write_text("rows: [coral+style, mmd+style, mmd+given]")
    output = clone.run("snakemake", "--cores", "8", "results/mine.csv", "results/report.html")
    assert [output.count(f"rule {name}") for name in ("labels", "instant_labels", "train")] == [
        0,
        1,
        2,
    ]
    assert len(pd.read_csv(clone.directory / "results/runs.csv")) == 4
    assert '<h2 id="mine">' in (clone.directory / "results/report.html").read_text()
    assert "Nothing to be done" in clone.run(*TABLE1, "results/report.html", "results/runs.csv")

    # DVC would copy a tracked result that has a second link before each stage.
    link_counts = {
        file.name: file.stat().st_nlink for file in clone.directory.glob("results/models/*")
    }
    assert {name for name, count in link_counts.items() if count == 1} < initial_mtimes.keys()
    assert sorted(link_counts.values()) == [1, 1, 2, 2]

    make_images(clone.directory / "shapes", per_class=2, seed=1, domains=["red"])
    assert "Removed as out of date: results/mine.csv" in clone.run(*TABLE1)
    assert not list(clone.directory.glob("results/mine.*"))
    assert len(pd.read_csv(clone.directory / "results/runs.csv")) == 2
    assert "Incomplete: 2 of 3" in (clone.directory / "results/report.html").read_text()
    outdated = {path.parent.name for path in redomain.clean(clone.directory)}
    assert outdated == {"prepared", "features", "splits", "scores", "prepare", "split", "evaluate"}


@pytest.mark.slow
def test_snakemake_reuses_dvc_results_after_mtimes_and_cache_are_lost(tmp_path):
    clone = create_clone(tmp_path / "clone", methods=["erm"])
    clone.drop_privileges()
    clone.run("dvc", "config", "cache.type", "hardlink")  # which makes the outputs read-only
    clone.run("dvc", "repro")
    assert "Nothing to be done" in clone.run(*TABLE1)

    for cache_directory in ("data/prepared", ".snakemake", "results/.state"):
        shutil.rmtree(clone.directory / cache_directory)
    for age, directory in enumerate(RESULTS):  # make each output older than its inputs
        for file in (clone.directory / "results" / directory).iterdir():
            os.utime(file, (1e9 - age, 1e9 - age))
    (labels,) = clone.get_result_mtimes("labels")
    assert "Nothing to be done" in clone.run(*TABLE1, f"results/labels/{labels}")

    make_images(clone.directory / "shapes", per_class=2, seed=1, domains=["red"])
    output = clone.run("dvc", "repro")  # detects the new images, though no stage lists them
    assert (output.count("rule evaluate"), output.count("rule train")) == (1, 0)

    clone.run("dvc", "checkout", "--relink")
    clone.run("test", "-w", "results/table1.csv", succeeds=False)
    clone.edit("pipeline/redomain/reporting/notes.py", "selected by ", "picked by ")
    clone.run(*TABLE1)
    assert "picked by " in (clone.directory / "results/table1.md").read_text()


@pytest.mark.slow
def test_tables_follow_settings_and_reverting_reuses_results(tmp_path):
    clone = create_clone(tmp_path / "clone", methods=["erm"])
    clone.run("snakemake", "--cores", "8")  # with no target, the tables in the settings
    initial_mtimes, initial_table = clone.get_result_mtimes(*RESULTS), read_table(clone)

    clone.run(*TABLE1, "--config", "train={steps: 2}")
    assert "train.steps=2" in read_table(clone)["settings"][0]
    assert (len(clone.get_result_mtimes("labels")), len(clone.get_result_mtimes("models"))) == (
        1,
        2,
    )
    assert "rule train" not in clone.run(*TABLE1)
    assert read_table(clone).equals(initial_table)

    (clone.directory / "results/models/mine.safetensors").write_text("not the workflow's")
    assert "0 outdated" in clone.run("redomain", "clean", "--delete")
    # A model, its scores, and their logs.
    assert "4 unused" in clone.run("redomain", "clean", "--all-unused")
    assert len(clone.get_result_mtimes("models")) == 3
    clone.run("redomain", "clean", "--all-unused", "--delete")
    assert clone.get_result_mtimes(*RESULTS).keys() == {*initial_mtimes, "mine.safetensors"}

    clone.edit("pipeline/redomain/reporting/notes.py", "selected by ", "picked by ")
    assert "rule train" not in clone.run(*TABLE1)
    assert "picked by " in (clone.directory / "results/table1.md").read_text()
    assert initial_mtimes.items() <= clone.get_result_mtimes(*RESULTS).items()

    forced = clone.run(*TABLE1, "--dry-run", "--forcerun", "train")
    assert [forced.count(f"rule {step}") for step in ("labels", "train", "evaluate")] == [0, 1, 1]
    clone.edit("pipeline/redomain/methods/erm.py")
    assert clone.run(*TABLE1, "--dry-run").count("rule train") == 1


@pytest.mark.slow
def test_killed_workflow_resumes_to_same_weights(tmp_path):
    settings = {"train.steps": 400, "train.selection": "last", "compute.checkpoint_seconds": 0.1}
    clone = create_clone(tmp_path / "clone", methods=["fvd"], **settings)
    process = clone.start(*TABLE1)
    wait_for_checkpoint(clone, process)
    os.killpg(process.pid, signal.SIGSTOP)
    assert re.search(r"train +0 +1 +0 +0 +0", redomain.status(clone.directory))
    with pytest.raises(redomain.RedomainError, match="A workflow is running"):
        redomain.clean(clone.directory, delete=True)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert clone.get_result_mtimes("models", "scores") == {}
    status = wait_until_stopped(clone)
    assert re.search(r"train +0 +0 +1 +0 +0", status)
    assert "Repeat the command to resume it" in status

    assert "resuming from step" in clone.run(*TABLE1)
    (split,), (model,) = (
        list(clone.directory.glob(f"results/{name}/*")) for name in ("splits", "models")
    )
    arguments = (split, None, "fvd", TINY_SETTINGS | settings | {"train.lr": 5e-3})
    assert have_equal_weights(
        model, redomain.train(clone.directory / "shapes", tmp_path / "model", *arguments)
    )
    assert not list(clone.directory.glob("results/checkpoints/.*"))


@pytest.mark.parametrize(
    ("method", "diverging_setting"), [("coral", "stage2.coral.weight"), ("htcl", "stage1.htcl.lr")]
)
@pytest.mark.slow
def test_failure_in_either_stage_under_dvc_leaves_other_runs_scored(
    tmp_path, method, diverging_setting
):
    clone = create_clone(
        tmp_path / "clone",
        methods=[method, "erm"],
        **{diverging_setting: 1e30 if method == "htcl" else 1e300},
    )
    assert "diverged" in clone.run("dvc", "repro", succeeds=False)
    assert "Incomplete: 1 of 2" in redomain.table(workdir=clone.directory)


def test_failed_job_does_not_stop_other_jobs(tmp_path):
    clone = create_clone(
        tmp_path / "clone", methods=["coral", "erm"], **{"stage2.coral.weight": 1e300}
    )
    (clone.directory / "results").mkdir()
    (clone.directory / "results/table1.csv").write_text(
        "method,labeller,variant,mean\nerm,given,,1"
    )
    assert "diverged" in clone.run(*TABLE1, succeeds=False)
    assert not (clone.directory / "results/table1.csv").exists()
    status = clone.run("redomain", "status")
    assert re.search(r"train +1 +0 +0 +1 +0", status)
    assert re.search(r"Failed: results/logs/train/\S+coral\S+\n +Error: .* diverged", status)
    assert "Incomplete: 1 of 2 runs are missing" in clone.run("redomain", "table")
    assert read_table(clone)["missing"].tolist() == [1, 0]
    assert "rule train" in clone.run(*TABLE1, "--dry-run")  # an incomplete table is not up to date


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "methods=corral"], "Did you mean 'coral'?"),
        (["--config", "targets=pink"], "Choose from: blue, green, red"),
        (["results/table9.csv"], "Choose from: table1, table2"),
    ],
)
def test_invalid_input_prints_one_line_error(tmp_path, arguments, message):
    output = create_clone(tmp_path / "clone").run(*TABLE1, *arguments, succeeds=False)
    assert message in output.splitlines()[-1]
    assert "Traceback" not in output


def test_missing_downloads_are_listed_and_fetched_only_by_run(tmp_path):
    clone = create_clone(tmp_path / "clone", data="pacs", targets=["photo"], methods=["erm+style"])
    clone.environment["HF_HOME"] = str(tmp_path / "empty")
    clone.edit("params.yaml", "preset: demo", "preset: laptop")
    expected_message = (
        "Not fetched yet: the images of pacs, the weights of resnet18, the weights of vit_small"
    )
    listing = clone.run("snakemake", "--dry-run")
    assert (listing.count("rule train"), listing.count(expected_message)) == (1, 1)
    assert expected_message in clone.run(*RUN, "--dry-run")
    assert expected_message in clone.run("redomain", "status")
    for command in (redomain.table, redomain.clean, partial(redomain.figure, "figure4")):
        with pytest.raises(redomain.RedomainError, match="Run `redomain download pacs`"):
            command(workdir=clone.directory)
    assert not (clone.directory / "data").exists()


def test_initial_labeller_weights_are_listed_as_missing_downloads(tmp_path):
    clone = create_clone(tmp_path / "clone")
    clone.environment["HF_HOME"] = str(tmp_path / "empty")
    command = ("redomain", "run", "pacs", "--methods=htcl", "--seeds=0", "--dry-run")
    assert "the weights of resnet18. " in clone.run(*command)
    assert "the weights of vit_small" in clone.run(*command, "--set=domains=5")


@pytest.mark.slow
def test_concurrent_workflows_train_each_model_once(tmp_path):
    clone = create_clone(tmp_path / "clone", methods=["erm"])
    processes = [clone.start(*TABLE1), clone.start(*TABLE1)]
    output = "".join(process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert (output.count("rule train"), output.count("Waiting for it to end")) == (1, 1)
    assert read_table(clone)["missing"].tolist() == [0]


def test_external_snakefile_imports_labels_rule(tmp_path):
    clone = create_clone(tmp_path / "clone")
    (clone.directory / "profiles").unlink()
    page = (REPOSITORY / "docs/extending.md").read_text()
    text = re.search(r"```snakemake\n(.*?)```", page, re.S)[1].replace("sketch", "red")
    (clone.directory / "Snakefile").write_text(text.replace('"pacs"', '"shapes", "preset": "demo"'))
    clone.run("snakemake", "--cores", "2")
    assert set(pd.read_csv(clone.directory / "domains/red.csv")["given_domain"]) == {
        "blue",
        "green",
    }
    assert "Nothing to be done" in clone.run("snakemake", "--cores", "2")
