"""Faults of the machine or of a run are reported as what they are."""

import errno
import fcntl
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
import yaml
from PIL import Image

import redomain
from helpers import REPOSITORY, TINY_SETTINGS, make_images
from redomain import RedomainError
from redomain.artifacts import hashing
from redomain.data import scan as scan_module
from redomain.utils import filesystem


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_running_out_of_memory_does_not_mark_an_image_unreadable(tmp_path, monkeypatch, error):
    def raise_error(*arguments, **options):
        raise error

    data, settings = make_images(tmp_path / "data", 2), TINY_SETTINGS | {"skip_unreadable": True}
    with monkeypatch.context() as patch, pytest.raises(RedomainError, match="Out of memory"):
        patch.setattr(Image.Image, "resize", raise_error)
        redomain.prepare(data, tmp_path / "out", settings)
    prepared = redomain.prepare(data, tmp_path / "out", settings)
    assert len(pd.read_parquet(prepared / "samples.parquet")) == 18


def test_without_flock_a_dead_holder_on_another_host_is_replaced(tmp_path, monkeypatch):
    def refuse_flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    code = """
import os, socket, sys
from pathlib import Path
socket.gethostname = lambda: "another-host"
from redomain.utils import filesystem
filesystem._supports_flock, filesystem.LEASE_SECONDS = lambda directory: False, 1.0
with filesystem.open_scratch_directory(Path(sys.argv[1])):
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "out"], check=True)
    lock = filesystem.get_lock_file(tmp_path / "out")
    assert "another-host" in lock.read_text()
    monkeypatch.setattr(fcntl, "flock", refuse_flock)
    monkeypatch.setattr(filesystem, "LEASE_SECONDS", 1.0)
    with filesystem.create_lock(lock, timeout=30):
        assert filesystem.is_lock_held(lock)
        with pytest.raises(TimeoutError):  # a live holder renews its lease
            filesystem.create_lock(lock, timeout=2).acquire()
    assert not filesystem.is_lock_held(lock)


def test_the_slurm_profile_falls_back_on_sacct_before_squeue_can_forget_a_job():
    profile = yaml.safe_load((REPOSITORY / "workflow/profiles/slurm/config.yaml").read_text())
    source = Path(find_spec("snakemake_executor_plugin_slurm").origin).read_text()
    longest_interval = int(re.search(r"max_sleep_time = (\d+)", source)[1])
    factor = int(re.search(r"dynamic_check_threshold = (\d+) \* initial_interval", source)[1])
    assert factor * profile["slurm-init-seconds-before-status-checks"] >= longest_interval


def test_the_keys_of_all_targets_hash_each_sample_once(images, monkeypatch):
    scanned, hashed_paths = scan_module.scan_data(images), []

    def record_digest(*values):
        hashed_paths.extend(re.findall(r"\.png", str(values)))
        return hashing.compute_digest(*values)

    assert scanned.original_hashes == {}
    monkeypatch.setattr(scan_module, "compute_digest", record_digest)
    assert (
        len({scanned.compute_source_fingerprint(target) for target in scanned.samples_by_domain})
        == 3
    )
    assert len(hashed_paths) == 90


def test_inspect_names_no_temporary_file(tmp_path, capsys):
    data = make_images(tmp_path / "data", 2)
    (data / "red/bar/copy.png").write_bytes((data / "red/bar/0.png").read_bytes())
    redomain.inspect(redomain.labels(data, tmp_path / "labels", "given"), settings=TINY_SETTINGS)
    output = capsys.readouterr().err
    assert "byte-identical copies" in output
    assert "findings.csv" not in output


def test_fit_reports_the_saved_model_and_its_weakest_class(images, prepared, tmp_path, capsys):
    settings = TINY_SETTINGS | {"train.steps": 20}
    model = redomain.fit(prepared, tmp_path / "model", "erm", settings=settings)
    output = capsys.readouterr().err
    rows = pd.read_parquet(redomain.split(prepared, tmp_path / "split", None, settings=settings))
    manifest = rows[rows["role"] == "val"]
    manifest.assign(path=f"{images}/" + manifest["path"]).to_csv(tmp_path / "val.csv")
    scores = redomain.evaluate(model, tmp_path / "val.csv")
    assert f"The saved model scores {scores['accuracy']:.1f}% on 18 held-out" in output
    name, accuracy = min(scores["accuracy_by_class"].items(), key=lambda item: item[1])
    assert f"weakest class is {name}, at {accuracy:.1f}%" in output
