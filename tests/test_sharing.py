"""Sharing results through a DVC remote, and running from an installed wheel."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

import redomain
from helpers import REPOSITORY, TINY_SETTINGS, Clone, create_clone, read_table

RESULTS = ("splits", "labels", "models", "scores")


def commit_all(clone):
    clone.run("git", "add", "--all")
    clone.run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "x")


@pytest.mark.slow
def test_second_clone_trains_on_pulled_labels(tmp_path):
    first_clone = create_clone(tmp_path / "first", methods=["htcl"])
    first_clone.run("dvc", "remote", "add", "--default", "shared", str(tmp_path / "remote"))
    first_clone.run("dvc", "repro")
    first_clone.run("dvc", "push")
    commit_all(first_clone)
    for file in (tmp_path / "remote").rglob("*"):
        assert file.is_dir() or str(tmp_path).encode() not in file.read_bytes()

    assert "shapes_htcl+htcl" in first_clone.run("dvc", "metrics", "show", "--json").replace(
        " ", "_"
    )
    first_clone.run("dvc", "plots", "show")
    assert "target_accuracy" in (first_clone.directory / "dvc_plots/index.html").read_text()

    (tmp_path / "elsewhere").mkdir()
    first_clone.run("git", "clone", ".", str(tmp_path / "elsewhere/second"))
    shutil.rmtree(first_clone.directory)
    second_clone = Clone(tmp_path / "elsewhere/second", is_copied=True)
    second_clone.run("dvc", "pull", "results/labels")
    methods = "methods=groupdro+htcl,mtl+htcl"
    output = second_clone.run(
        "snakemake", "--cores", "2", "results/table1.csv", "--config", methods
    )
    assert [output.count(f"rule {step}") for step in ("labels", "train")] == [0, 2]
    assert read_table(second_clone)["missing"].tolist() == [0] * 2

    # Neither a pull nor an experiment, which starts with a forced checkout, deletes those models.
    result_names = second_clone.get_result_mtimes(*RESULTS).keys()
    second_clone.start("dvc", "pull").communicate()
    assert second_clone.get_result_mtimes(*RESULTS).keys() >= result_names
    assert "rule labels" not in second_clone.run("dvc", "exp", "run", "-S", "train.steps=3")
    assert second_clone.get_result_mtimes(*RESULTS).keys() > result_names
    assert "train.steps=3" in read_table(second_clone)["settings"][0]
    changes = json.loads(second_clone.run("dvc", "params", "diff", "--json"))
    assert changes["params.yaml"]["train.steps"]["new"] == 3


@pytest.fixture(scope="module")
def wheel_site_directory(tmp_path_factory):
    """Build and unpack a wheel. Only its dependencies come from the test environment."""
    directory = tmp_path_factory.mktemp("installed")
    subprocess.check_call(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=REPOSITORY
    )
    shutil.unpack_archive(next(directory.glob("*.whl")), directory / "site", "zip")
    return directory / "site"


@pytest.mark.slow
def test_init_from_wheel_creates_snakemake_and_dvc_project(wheel_site_directory, images, tmp_path):
    project = Clone(tmp_path / "my project", is_copied=True)
    project.environment["PYTHONPATH"] = str(wheel_site_directory)
    assert str(wheel_site_directory) in project.run(
        sys.executable, "-c", "import redomain; print(redomain)"
    )
    project.run("redomain", "init", ".")
    assert "false" in project.run("dvc", "config", "core.analytics")

    file = project.directory / "params.yaml"
    values = (
        yaml.safe_load(file.read_text()) | TINY_SETTINGS | {"data": str(images), "methods": ["erm"]}
    )
    file.write_text(yaml.safe_dump(values | {"targets": ["red"], "seeds": [0], "train": None}))
    project.run("snakemake", "--cores", "8", "results/table1.csv")
    assert "rule train" not in project.run("dvc", "repro")
    assert read_table(project)["missing"].tolist() == [0]
    with pytest.raises(redomain.RedomainError, match="already has Snakefile"):
        redomain.init(project.directory)
