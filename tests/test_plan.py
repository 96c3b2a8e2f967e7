"""Cache invalidation: which jobs get a new output path, and so rerun, after each change."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import redomain
from helpers import TINY_SETTINGS, Clone, make_images, run_in_process
from redomain.artifacts import pretrained_weights
from redomain.config import yaml_io
from redomain.config.settings import resolve_settings
from redomain.nn.backbones import Backbone
from redomain.orchestration.job_submissions import JobSubmission, assign_group, build_submission
from redomain.planning import history, table_specs
from redomain.planning.plan import Plan, collect_dependencies
from redomain.planning.plan_loader import load_plan
from redomain.utils.filesystem import write_text

BASE_SETTINGS = {"preset": "demo", "methods": "erm,coral,htcl", "targets": "red", "seeds": 0}
MODELS = {"train erm", "train coral", "train htcl"}
SCORES = {"evaluate erm", "evaluate coral", "evaluate htcl"}
LABELS = {"labels given", "labels htcl"}
HTCL = {"labels htcl", "train htcl", "evaluate htcl"}


def plan_outputs(data, **changes):
    plan = Plan(resolve_settings(BASE_SETTINGS, {"data": data}, changes), fetch=False)
    plan.list_runs("table1")
    return {output: job.step for output, job in plan.jobs.items() if job.step != "features"}


def find_changed_jobs(before, after):
    def format_job_name(output, step):
        parts = output.split("-")
        return step if step in ("prepare", "split") else f"{step} {parts[3]}"

    return {format_job_name(output, step) for output, step in after.items() if output not in before}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"train.lr": "0.003", "compute.threads": 7, "stage2.mmd.weight": 3}, set()),
        ({"train.steps": 7}, MODELS | SCORES),
        ({"stage2.coral.weight": 2}, {"train coral", "evaluate coral"}),
        ({"stage1.htcl.rounds": 3}, HTCL),
        ({"domains": 3}, HTCL),
        ({"stage1.style.most_domains": 3}, set()),
        ({"split.rule": "domainbed"}, {"split"} | LABELS | MODELS | SCORES),
        ({"train.image_size": 32}, {"prepare", "labels htcl"} | MODELS | SCORES),
        ({"methods": "fvd,htcl,erm"}, {"train fvd", "evaluate fvd"}),
    ],
)
def test_setting_change_invalidates_dependent_jobs(images, changes, expected):
    assert find_changed_jobs(plan_outputs(images), plan_outputs(images, **changes)) == expected


@pytest.mark.parametrize(
    ("base", "change", "expected"),
    [
        ({"methods": "erm+kmeans"}, "stage1.htcl.rounds", "labels kmeans"),
        ({"methods": "htcl", "domains": 3}, "stage1.style.most_domains", "labels htcl"),
    ],
)
def test_labeller_key_depends_on_upstream_labeller_settings(images, base, change, expected):
    assert expected in find_changed_jobs(
        plan_outputs(images, **base), plan_outputs(images, **base | {change: 3})
    )


def test_labels_file_is_keyed_by_content(images, tmp_path):
    def plan_with_labels(text):
        (tmp_path / "red.csv").write_text(text)
        return plan_outputs(images, methods=f"erm,coral+{tmp_path}/{{target}}.csv")

    assert find_changed_jobs(plan_with_labels("a"), plan_with_labels("b")) == {
        "labels red",
        "train coral",
        "evaluate coral",
    }


def test_added_seed_or_target_keeps_existing_outputs(images):
    assert (
        plan_outputs(images).keys() < plan_outputs(images, seeds="1,0", targets="blue,red").keys()
    )


def test_images_are_keyed_by_content(images, tmp_path):
    copy = shutil.copytree(images, tmp_path / images.name)
    assert plan_outputs(copy) == plan_outputs(images)
    make_images(copy, per_class=1, seed=1, domains=["red"])
    assert (
        find_changed_jobs(plan_outputs(images), plan_outputs(copy)) == {"prepare", "split"} | SCORES
    )
    make_images(copy, per_class=1, seed=2, domains=["blue"])
    assert not plan_outputs(images).keys() & plan_outputs(copy).keys()


def test_source_image_duplicated_in_target_invalidates_training(images, tmp_path):
    copy = shutil.copytree(images, tmp_path / images.name)
    shutil.copy(copy / "blue/bar/0.png", copy / "red/bar/0.png")
    assert find_changed_jobs(plan_outputs(images), plan_outputs(copy)) >= MODELS


def test_weights_are_keyed_by_content(images, tmp_path):
    def plan_with_weights(name, value):
        save_file({"weight": torch.tensor([value])}, tmp_path / name)
        return plan_outputs(images, **{"train.weights": tmp_path / name})

    first = plan_with_weights("a", 1.0)
    assert plan_with_weights("b", 1.0) == first
    assert find_changed_jobs(first, plan_with_weights("a", 2.0)) == MODELS | SCORES


def test_tables_share_labels_and_runs(images):
    plan = Plan(
        resolve_settings(BASE_SETTINGS, {"data": images, "methods": "coral,htcl,htcl+style"}),
        fetch=False,
    )
    table1_models = {run.train_job for run in plan.list_runs("table1")}
    before = set(plan.jobs)
    assert (
        len(table1_models & {run.train_job for run in plan.list_runs("table4")}) == 1
    )  # coral+given
    added_outputs = [
        output for output, job in plan.jobs.items() if output not in before and job.step == "labels"
    ]
    assert [output.split("-")[3] for output in added_outputs] == ["random"]


def test_standalone_labels_job_matches_table_job_and_needs_no_weights(images):
    plan = Plan(resolve_settings(BASE_SETTINGS, {"data": images}), fetch=False)
    labels_plan = Plan(
        resolve_settings(BASE_SETTINGS, {"data": images, "train.weights": "absent.pth"}), fetch=True
    )
    assert (
        labels_plan.get_labels_job("HTCL", "red", 0).output
        == plan.list_runs("table1")[-1].labels_job.output
    )
    assert {job.step for job in labels_plan.jobs.values()} == {"prepare", "split", "labels"}


def test_source_edit_invalidates_dependent_jobs(images, tmp_path):
    clone = Clone(tmp_path / "clone")
    code = (
        "import json, sys; from redomain.planning.plan import Plan;"
        "from redomain.config.settings import resolve_settings;"
        "plan = Plan(resolve_settings(json.loads(sys.argv[1])), False); plan.list_runs('table1');"
        "print(json.dumps({output: job.step for output, job in plan.jobs.items()}))"
    )

    def plan_in_clone():
        settings = json.dumps(BASE_SETTINGS | {"data": str(images)})
        return json.loads(clone.run(sys.executable, "-c", code, settings))

    before = plan_in_clone()
    assert before == plan_outputs(images)  # at another path
    package = clone.directory / "pipeline/redomain"
    source = (package / "methods/coral.py").read_text().replace("class CORAL", "class MyCoral")
    (package / "methods/my_coral.py").write_text(source)
    trainer = package / "engine/trainer.py"
    trainer.write_bytes(trainer.read_bytes().replace(b"\n", b"\r\n"))
    for file, expected in {
        "reporting/tables.py": set(),
        "methods/coral.py": {"train coral", "evaluate coral"},
        "nn/moment_distance.py": {"train coral", "evaluate coral", "train htcl", "evaluate htcl"},
        "labellers/components/heterogeneity.py": HTCL,
        "engine/trainer.py": {"labels htcl"} | MODELS | SCORES,
        "batching/augment.py": LABELS | MODELS | SCORES,
        "data/decode.py": {"prepare", "split"} | LABELS | MODELS | SCORES,
    }.items():
        clone.edit(package / file)
        after = plan_in_clone()
        assert find_changed_jobs(before, after) == expected, file
        before = after


FROZEN_SETTINGS = {
    "preset": "laptop",
    "train.backbone": "small_cnn",
    "train.freeze_backbone": True,
    "stage1.htcl.backbone": "small_cnn",
    "stage1.ipirm.backbone": "small_cnn",
}


def plan_runs(data, **changes):
    settings = resolve_settings(BASE_SETTINGS, {"data": data}, FROZEN_SETTINGS, changes)
    return Plan(settings, fetch=False).list_runs("table1")


def test_runs_share_one_features_job_per_image_size(images):
    def find_features_outputs(**changes):
        runs = plan_runs(images, methods="erm,coral", targets="red,blue", seeds="0,1", **changes)
        return {
            tuple(job.output for job in consumer.dependencies if job.step == "features")
            for run in runs
            for consumer in (run.train_job, run.evaluate_job)
        }

    ((output,),) = find_features_outputs()
    assert find_features_outputs(**{"train.lr": 0.1}) == {(output,)}
    assert find_features_outputs(**{"train.image_size": 32}) != {(output,)}
    assert find_features_outputs(**{"train.freeze_backbone": False}) == {()}


def test_only_short_runs_without_a_long_labelling_share_a_submission(images):
    def list_groups(**changes):
        runs = plan_runs(images, methods="erm,htcl,coral+ipirm", **changes)
        return [assign_group(run.train_job, JobSubmission()).group for run in runs]

    assert list_groups() == ["short", "short", None]
    assert list_groups(**{"train.freeze_backbone": False}) == [None] * 3


def test_planning_any_backbone_imports_no_torch(images, tmp_path):
    code = f"""
import sys, redomain
redomain.run({str(images)!r}, settings={{"train.backbone": "resnet26"}}, dry_run=True)
assert not {{"torch", "timm"}} & sys.modules.keys()
"""
    subprocess.check_call([sys.executable, "-c", code], cwd=tmp_path)


def test_run_reads_params_file_unless_data_is_given(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "params.yaml").write_text(f"data: {images}\npreset: demo\nmethods: [groupdro]")
    assert "groupdro" in redomain.run(dry_run=True)
    assert "groupdro" not in redomain.run(images, preset="demo", dry_run=True)


def test_probe_tables_omit_methods_that_need_images_and_request_no_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = {"preset": "probe", "compute.device": "cuda", "search.trial_count": 2}
    rows = Plan(resolve_settings(values), fetch=False).get_rows("fvd_table3")
    assert [row.method for row in rows] == ["erm", "rsc", "fvd"]
    jobs = collect_dependencies([rows[0].runs[0].evaluate_job])
    submissions = {job.step: build_submission(job, Path("config"), True) for job in jobs}
    assert [step for step, submission in submissions.items() if submission.gpu] == ["features"]
    assert "--set=compute.device=cpu" in submissions["evaluate"].command
    assert {submissions[step].threads for step in ("trial", "train", "evaluate")} == {1}


def test_commands_use_a_moved_workdir_without_changing_directory(images, tmp_path, monkeypatch):
    settings = TINY_SETTINGS | {"data": "shapes", "targets": "red", "seeds": 0, "train.steps": 2}
    settings |= {"methods": "mine+given", "figures": "nearest", "train.weights": "weights.pt"}
    with chdir(shutil.copytree(images, tmp_path / "original/shapes").parent):
        torch.save(Backbone("small_cnn", 16, None).network.state_dict(), "weights.pt")
        write_text(Path("beside.py"), "")
        method = "from redomain.methods.erm import ERM\nclass Mine(ERM): ...\n"
        write_text(Path("custom/mine.py"), f"{method}def unused(): import beside")
        write_text(Path("custom/nearest.yaml"), "{rows: [mine+given], draw: neighbours}")
        yaml_io.write_settings(Path("params.yaml"), settings)
        plan = run_in_process(settings)
        history.record_plan(plan)
    (tmp_path / "original").rename(tmp_path / "moved")
    (tmp_path / "current").mkdir()
    workdir = Path("../moved")

    with chdir(tmp_path / "current"), monkeypatch.context() as patch:
        patch.setattr(os, "chdir", lambda _: pytest.fail("os.chdir was called"))
        assert re.search(r"evaluate +1 +0 +0 +0 +0", redomain.status(workdir))
        assert "missing" not in redomain.table(workdir=workdir)
        assert redomain.figure("nearest", workdir).samefile(workdir / "results/nearest.png")
        page = redomain.write_report(workdir).read_text()
        assert "mine+given has a mean accuracy" in page
        assert "Not drawn" not in page
        assert redomain.clean(workdir, all_unused=True) == {}
        settings |= {key: workdir / settings[key] for key in ("data", "train.weights")}
        listing = redomain.run(workdir=workdir, settings=settings, dry_run=True)
        assert "0 of 1 trainings remain" in listing

        write_text(workdir / "beside.py", "IS_EDITED = True")
        (run,) = plan.list_runs("table1")
        assert workdir / run.train_job.output in redomain.clean(workdir, delete=True)
        assert not list(workdir.glob("results/models/*"))
        assert not list(Path().iterdir())


def test_custom_directory_is_selected_per_thread(tmp_path):
    for name in ("first", "second"):
        write_text(tmp_path / name / f"custom/{name}.yaml", "rows: [erm]")

    def list_tables(name):
        with load_plan(tmp_path / name, {"tables": "all"}, fetch=False) as plan:
            return plan.tables

    with load_plan(tmp_path / "first", {}, fetch=False), ThreadPoolExecutor() as pool:
        assert pool.submit(list_tables, "second").result()[-1] == "second"
        assert table_specs.list_names("table")[-1] == "first"


def test_only_labellers_that_train_use_an_adapter(images):
    runs = plan_runs(images, methods="erm+htcl,erm+kmeans,erm+ipirm,erm+given")
    assert [run.labels_job.trains_adapter for run in runs] == [True, True, False, False]


def test_weights_are_found_after_a_download_in_the_same_process(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(pretrained_weights, "_timm_weights_files", {})
    assert pretrained_weights.needs_download("resnet18", "pretrained")
    repository = tmp_path / "models--timm--resnet18.tv_in1k"
    write_text(repository / "refs/main", "abc")
    write_text(repository / "snapshots/abc/model.safetensors", "")
    assert not pretrained_weights.needs_download("resnet18", "pretrained")
