"""`train.keep_snapshots`, and the target curve that `evaluate` computes from them."""

import pytest

import redomain
from helpers import CHECKPOINT_EVERY_STEP, TINY_SETTINGS, interrupt_at

SETTINGS = TINY_SETTINGS | {"train.steps": 12, "train.validate_every": 0.25}


@pytest.fixture
def score_training(prepared, split, tmp_path):
    def score(name, changes):
        model = redomain.train(prepared, tmp_path / name, split, settings=SETTINGS | changes)
        return redomain.evaluate(model, prepared, split=split)

    return score


@pytest.mark.parametrize("is_frozen", [False, True])
def test_curve_equals_shorter_runs_and_leaves_the_model_unchanged(score_training, is_frozen):
    common = {"train.freeze_backbone": is_frozen}
    plain = score_training("plain", common)
    scores = score_training("snapshots", common | {"train.keep_snapshots": True})
    assert "diagnostic_target_curve" not in plain
    for field in ("selected_steps", "predictions", "calibration_error", "final_validation"):
        assert scores[field] == plain[field]

    curve = scores["diagnostic_target_curve"]
    assert [point["step"] for point in curve] == [3, 6, 9, 12]
    for point in curve[::2]:
        changes = {"train.steps": point["step"], "train.selection": "last"}
        expected = score_training(f"last{point['step']}", common | changes)
        assert point["target_accuracy"] == expected["target_accuracy"]
        assert point["val_accuracy"] == pytest.approx(expected["val_accuracy"])


def test_resumed_training_keeps_its_snapshots(score_training, monkeypatch):
    changes = CHECKPOINT_EVERY_STEP | {"train.keep_snapshots": True}
    expected = score_training("uninterrupted", changes)["diagnostic_target_curve"]
    interrupt_at(monkeypatch, 8)
    with pytest.raises(KeyboardInterrupt):
        score_training("resumed", changes)
    assert score_training("resumed", changes)["diagnostic_target_curve"] == expected
