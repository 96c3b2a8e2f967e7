"""Manifests whose given splits interact with benchmarks, domains and the search."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import redomain
from helpers import COLOURS, TINY_SETTINGS
from redomain.artifacts.trial_files import TrialFiles
from redomain.data import benchmarks
from redomain.data.scan import scan_data
from redomain.engine import model_io
from redomain.steps.trial import TrialRunner

SETTINGS = TINY_SETTINGS | {"train.steps": 2, "split.near_duplicates": False}


def write_manifest(images, file, **splits_by_domain):
    """List the images of the named domains, each domain in one split."""
    rows = [
        (path, path.parent.name, domain, split)
        for domain, split in splits_by_domain.items()
        for path in sorted(images.glob(f"{domain}/*/*"))
    ]
    pd.DataFrame(rows, columns=["path", "class_name", "domain", "split"]).to_csv(file, index=False)
    return file


def test_test_split_of_a_complete_benchmark_is_kept(images, tmp_path, monkeypatch):
    sizes = dict.fromkeys(COLOURS, 30)
    benchmark = replace(benchmarks.BENCHMARKS["pacs"], images_per_domain=sizes, classes=3)
    monkeypatch.setitem(benchmarks.BENCHMARKS, "pacs", benchmark)
    file = tmp_path / "list.csv"
    scan = scan_data(write_manifest(images, file, blue="train", green="train", red="train"))
    assert scan.benchmark == benchmark

    write_manifest(images, file, blue="train", green="train", red="test")
    rows = pd.read_parquet(redomain.split(file, tmp_path / "split", None, settings=SETTINGS))
    assert rows["role"].eq("test").tolist() == rows["domain"].eq("red").tolist()


def test_validation_only_domain_gets_no_training_index(images, tmp_path):
    data = write_manifest(images, tmp_path / "list.csv", blue="train", green="val", red="train")
    model = redomain.fit(data, tmp_path / "model", "groupdro", settings=SETTINGS)
    header = model_io.read_header(model)
    assert (header["labeller"], header["domains"]) == ("given", 2)


def test_validation_only_domain_is_not_counted_as_a_source(images, tmp_path):
    data = write_manifest(images, tmp_path / "list.csv", blue="train", green="val")
    model = redomain.fit(data, tmp_path / "model", "coral", settings=SETTINGS)
    assert model_io.read_header(model)["labeller"] == "style"


def run_left_out_trial(data):
    settings = SETTINGS | {"search.trial_count": 2, "search.selection": "leave_one_domain_out"}
    split = redomain.split(data, "split.parquet", None, settings=settings)
    labels = redomain.labels(data, "labels.parquet", "given", split=split, settings=settings)
    files = TrialFiles("run", Path("model.safetensors"))
    runner = TrialRunner(str(data), split, labels, "erm", settings, Path("scratch"), files)
    return runner.run_trial(runner.trials[0])


def test_search_does_not_leave_out_the_only_validation_domain(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_manifest(images, tmp_path / "list.csv", blue="train", green="val", red="train")
    record = run_left_out_trial(data)
    assert record["steps"] == 2 * SETTINGS["train.steps"]  # without blue, and without red
    assert 0 <= record["val_accuracy"] <= 100


def test_search_is_rejected_if_no_domain_can_be_left_out(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_manifest(images, tmp_path / "list.csv", blue="train", green="val")
    with pytest.raises(redomain.RedomainError, match="Set it to source_validation"):
        run_left_out_trial(data)
