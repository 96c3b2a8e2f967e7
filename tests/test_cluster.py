"""`dvc repro` on real SLURM. `make test-cluster` starts the cluster and runs this."""

import os
import subprocess

import pandas as pd
import pytest

import redomain
from helpers import (
    NON_TERMINATING,
    RUN,
    create_clone,
    have_equal_weights,
    read_table,
    wait_for_checkpoint,
)

pytestmark = pytest.mark.skipif(
    not os.environ.get("REDOMAIN_CLUSTER"), reason="needs `make test-cluster`"
)
SETTINGS = {
    "methods": ["erm", "coral+style"],
    "train.steps": 600,
    "train.selection": "last",
    "compute.checkpoint_seconds": 0.1,
    "compute.device": "cpu",
    "compute.minutes": 7,
    "compute.memory_gb": 3,
}


def list_slurm_jobs(*filters):
    command = ["squeue", "--noheader", "--Format=JobID:|,State:|,TimeLimit:|,tres-alloc:|,Comment:"]
    lines = subprocess.check_output([*command, *filters], text=True).splitlines()
    return pd.DataFrame(
        [line.split("|") for line in lines], columns=["id", "state", "time", "tres", "rule"]
    )


def test_cancelled_job_resumes_and_matches_local_run(tmp_path):
    cluster, local = (create_clone(tmp_path / name, **SETTINGS) for name in ("cluster", "local"))
    cluster.environment["SNAKEMAKE_PROFILE"] = "workflow/profiles/slurm"
    # Shorten the polling interval to speed up the test.
    profile = "workflow/profiles/slurm/config.yaml"
    cluster.edit(profile, "status-checks: 60", "status-checks: 2\nseconds-between-status-checks: 2")
    cluster.edit(profile, "  short: 12", "  none: 1")  # one submission per job, as for long jobs
    process = cluster.start("dvc", "repro")
    checkpoint = wait_for_checkpoint(cluster, process, "*erm*")
    running = list_slurm_jobs("--states=running")
    (job_id,) = running["id"][running["rule"].str.contains("rule_train.*erm")]
    subprocess.check_call(["scancel", job_id])
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output

    (log,) = cluster.directory.glob("results/logs/train/*erm*")
    assert "resuming from step" in log.read_text()
    assert not checkpoint.exists()
    queued = list_slurm_jobs("--states=all")
    queued = queued[~queued["rule"].str.contains("rule_features")]
    rules = queued["rule"].str.extract("rule_([a-z]+)")[0]
    assert rules.value_counts().to_dict() == {"train": 3, "evaluate": 2, "labels": 1}
    assert queued["state"].value_counts().to_dict() == {"COMPLETED": 5, "CANCELLED": 1}
    assert set(queued["time"][rules == "train"]) == {"7:00"}
    assert queued["tres"].str.contains("mem=3000M").all()

    local.run("snakemake", "--cores", "2", "results/table1.csv")
    assert read_table(cluster)["missing"].tolist() == [0, 0]
    assert read_table(cluster).equals(read_table(local))
    for name in local.get_result_mtimes("models"):
        assert have_equal_weights(
            *(clone.directory / "results/models" / name for clone in (cluster, local))
        )


@pytest.mark.slow
def test_short_runs_share_a_submission_and_survive_a_failed_neighbour(tmp_path):
    settings = {"methods": ["coral", "erm", "mmd+style"], "stage2.coral.weight": 1e300}
    cluster = create_clone(tmp_path / "cluster", **settings, **{"compute.memory_gb": 3})
    profile = "workflow/profiles/slurm/config.yaml"
    cluster.edit(profile, "status-checks: 60", "status-checks: 2\nseconds-between-status-checks: 2")
    cluster.edit(profile, "retries: 5", "retries: 1")
    earlier_ids = set(list_slurm_jobs("--states=all")["id"])
    cluster.run("snakemake", "--profile", "workflow/profiles/slurm", succeeds=False)

    jobs = list_slurm_jobs("--states=all")
    groups = jobs[~jobs["id"].isin(earlier_ids) & ~jobs["rule"].str.contains("rule_features")]
    assert groups["state"].tolist() == ["FAILED", "FAILED"]
    assert groups["tres"].str.contains("cpu=1,mem=3000M").all()
    assert set(groups["time"]) == {"1:10:00"}  # 7 jobs of 10 minutes
    assert "Incomplete: 1 of 3" in redomain.table(workdir=cluster.directory)
    # The retry repeated only the failed training.
    (failed_log,) = cluster.directory.glob("results/logs/train/*coral*")
    assert "diverged" in failed_log.read_text()
    assert max(cluster.get_result_mtimes("models", "scores").values()) < (
        failed_log.stat().st_mtime_ns
    )


def test_sigterm_cancels_slurm_jobs(tmp_path):
    cluster = create_clone(
        tmp_path / "cluster", **SETTINGS | NON_TERMINATING | {"methods": ["erm"]}
    )
    cluster.environment["SNAKEMAKE_PROFILE"] = "workflow/profiles/slurm"
    process = cluster.start(*RUN)
    checkpoint = wait_for_checkpoint(cluster, process)
    assert len(list_slurm_jobs("--states=running")) == 1
    process.terminate()
    process.communicate(timeout=60)
    assert list_slurm_jobs("--states=pending,running").empty
    assert checkpoint.exists()


@pytest.mark.slow
def test_job_fails_if_allocated_gpu_is_unusable(tmp_path):
    settings = SETTINGS | {"methods": ["erm"], "compute.device": "auto"}
    cluster = create_clone(tmp_path / "cluster", **settings)
    profile = "workflow/profiles/slurm/config.yaml"
    cluster.edit(profile, "status-checks: 60", "status-checks: 2\nseconds-between-status-checks: 2")
    cluster.edit(profile, "retries: 5", "retries: 0")
    cluster.run("snakemake", "--profile", "workflow/profiles/slurm", succeeds=False)
    (log,) = cluster.directory.glob("results/logs/train/*erm*")
    assert "This job was given a GPU, but torch" in log.read_text()
