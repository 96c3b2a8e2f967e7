import pytest

import redomain
from helpers import CHECKPOINT_EVERY_STEP, TINY_SETTINGS, interrupt_at, read_parquet_header


def test_fewer_rounds_give_a_prefix_of_the_candidates(prepared, tmp_path):
    split, heterogeneities = redomain.split(prepared, tmp_path / "split", "red", seed=1), []
    for rounds in (1, 2):
        settings = TINY_SETTINGS | {"stage1.htcl.rounds": rounds}
        labels = redomain.labels(
            prepared, tmp_path / f"labels{rounds}", "htcl", split=split, settings=settings
        )
        heterogeneities.append([item["H"] for item in read_parquet_header(labels)["candidates"]])
    assert None not in heterogeneities[0]
    assert heterogeneities[0] == heterogeneities[1][:1]


@pytest.mark.parametrize(
    ("changes", "pretraining_count"),
    [
        ({"stage1.htcl.rounds": 2, "stage1.htcl.heterogeneity_weight": 0.5}, 1),
        ({"stage1.htcl.lr": 0.01}, 2),
    ],
)
def test_jobs_share_only_an_equal_pretraining(
    prepared, split, tmp_path, changes, pretraining_count
):
    def find_candidates(name, settings, scratch):
        arguments = {"split": split, "settings": TINY_SETTINGS | settings, "scratch": scratch}
        labels = redomain.labels(prepared, tmp_path / name, "htcl", **arguments)
        return read_parquet_header(labels)["candidates"]

    scratch = tmp_path / "scratch"
    find_candidates("first", {"stage1.htcl.rounds": 1}, scratch)
    assert find_candidates("shared", changes, scratch) == find_candidates("alone", changes, None)
    assert len(list(scratch.glob(".pretraining-*"))) == pretraining_count


def test_interrupted_job_resumes_from_another_jobs_pretraining(
    prepared, split, tmp_path, monkeypatch
):
    def find_heterogeneities(rounds):
        settings = TINY_SETTINGS | CHECKPOINT_EVERY_STEP
        settings |= {"stage1.htcl.rounds": rounds, "stage1.htcl.pretrain_epochs": 4}
        arguments = {"split": split, "settings": settings, "scratch": tmp_path / "scratch"}
        labels = redomain.labels(prepared, tmp_path / f"labels{rounds}", "htcl", **arguments)
        return [item["H"] for item in read_parquet_header(labels)["candidates"]]

    interrupt_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        find_heterogeneities(2)
    assert find_heterogeneities(1) == find_heterogeneities(2)[:1]
