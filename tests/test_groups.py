"""Metrics, groups and stored predictions, against naive versions and from a real model."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score

import redomain
from helpers import TINY_SETTINGS, run_in_process
from redomain.artifacts import stored_predictions
from redomain.cli import app
from redomain.engine.groups import find_underrepresented_groups
from redomain.engine.metrics import compute_metrics
from redomain.reporting.run_metrics import GROUP_METRICS, RunMetrics


def draw_rows(seed, row_count):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "class_name": rng.choice(["a", "b b", "007"], row_count, p=[0.7, 0.2, 0.1]),
            "prediction": rng.choice(["a", "b b", "other"], row_count),
            "confidence": rng.random(row_count).clip(0.3, 0.9) / 0.9 - 1e-9,
            "domain": rng.choice(["x", "y"], row_count),
            "attribute": rng.choice(["", "p", "q,r"], row_count),
        }
    )


def build_run_metrics(target, training, group_by=()):
    target_columns, training_columns = (
        rows.drop(columns=["prediction", "confidence"]).to_dict("list")
        for rows in (target, training)
    )
    stored = stored_predictions.encode_predictions(
        list(target["prediction"]), target_columns, training_columns
    )
    return RunMetrics(json.loads(json.dumps({"predictions": stored})), group_by)


@pytest.mark.parametrize(("seed", "row_count"), [(0, 1), (1, 2), (2, 30), (3, 500)])
def test_metrics_match_reference_implementations(seed, row_count):
    rows = draw_rows(seed, row_count)
    scores, is_correct = compute_metrics(rows), rows["class_name"] == rows["prediction"]
    interval = binomtest(int(is_correct.sum()), row_count).proportion_ci(method="wilson")
    assert scores["accuracy_interval"] == pytest.approx(100 * np.array(interval), abs=1e-9)
    labels = list(rows["class_name"].unique())
    f1 = f1_score(rows["class_name"], rows["prediction"], labels=labels, average="macro")
    assert scores["macro_f1"] == pytest.approx(100 * f1)
    masks = [rows["confidence"].between(low / 15, (low + 1) / 15, "right") for low in range(15)]
    expected_error = sum(
        mask.mean() * abs(is_correct[mask].mean() - rows["confidence"][mask].mean())
        for mask in masks
        if mask.any()
    )
    assert scores["calibration_error"] == pytest.approx(100 * expected_error)


@pytest.mark.parametrize(
    ("group_by", "columns"),
    [
        ((), ["attribute"]),
        (("domain",), ["domain"]),
        (("Attribute", "class_name", "domain"), ["attribute", "domain"]),
    ],
)
def test_stored_predictions_give_naive_group_metrics(group_by, columns):
    target, training = draw_rows(0, 200), draw_rows(1, 300)
    even_share = 1 / len(pd.concat([target, training]).drop_duplicates(columns))
    minority, majority = [], []
    for (class_name, *values), rows in target.groupby(["class_name", *columns]):
        class_rows = training[training["class_name"] == class_name]
        share = (class_rows[columns] == values).all(axis=1).mean()
        accuracy = 100 * (rows["prediction"] == class_name).mean()
        (minority if share < even_share else majority).append(accuracy)
    everything = minority + majority
    expected = [np.mean(minority), np.mean(majority), np.mean(everything), min(everything)]
    metrics = build_run_metrics(target, training, group_by)
    assert list(map(metrics.get_value, GROUP_METRICS)) == pytest.approx(expected)


def test_even_groups_are_no_minority_but_unseen_groups_are():
    counts = Counter({("a", "x"): 5, ("a", "y"): 5, ("b", "x"): 9})
    keys = [*counts, ("b", "y"), ("c", "x")]
    assert find_underrepresented_groups(keys, counts) == {("b", "y"), ("c", "x")}


def test_is_minority_applies_only_if_constant_within_groups():
    rows = draw_rows(0, 200)
    rows["Is Minority"] = rows["attribute"].map({"p": "TRUE", "": "", "q,r": "0"})
    assert {key[1] for key in build_run_metrics(rows, rows).marked_groups} == {"p"}
    assert build_run_metrics(rows, rows, ["domain"]).marked_groups is None
    rows["Is Minority"] = "rare"
    with pytest.raises(redomain.RedomainError, match="is_minority has the value 'rare'"):
        build_run_metrics(rows, rows).get_value(GROUP_METRICS[0])


def test_column_with_too_many_values_is_not_stored():
    rows = draw_rows(0, 1001).assign(serial=list(map(str, range(1001))))
    with pytest.raises(redomain.RedomainError, match=r"'serial'.*over 1,000 values"):
        build_run_metrics(rows, rows, ["serial"]).get_value("worst_group_accuracy")


def test_table_and_evaluate_agree_and_regrouping_runs_no_job(images, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    paths = sorted(shutil.copytree(images, Path("images")).rglob("*.png"))
    manifest = pd.DataFrame(
        {
            "path": [path.as_posix() for path in paths],
            "class_name": [path.parent.name for path in paths],
            "domain": [path.parts[1] for path in paths],
            "Camera Model": [["007", "1e3", ""][int(path.stem) % 3] for path in paths],
        }
    )
    manifest.loc[[61, 64, 72, 85], "class_name"] = ["ring", "disc", "bar", "bar"]  # wrong labels
    manifest.to_csv("all.csv", index=False)
    manifest[manifest["domain"] == "red"].to_csv("red.csv", index=False)
    settings = TINY_SETTINGS | {"data": "all.csv", "methods": "erm", "targets": "red", "seeds": "0"}
    (run,) = run_in_process(settings).list_runs("table1")

    model = run.train_job.output
    scores = redomain.evaluate(model, "red.csv", group_by="camera_model")
    assert scores == redomain.evaluate(model, "red.csv", group_by=["class_name", "Camera Model"])
    rows = redomain.predict(model, "red.csv").merge(manifest, on="path")
    accuracies = 100.0 * (rows["prediction"] == rows["class_name"])
    expected = accuracies.groupby([rows["class_name"], rows["Camera Model"]]).mean()
    actual = {tuple(group["group"].values()): group["accuracy"] for group in scores["groups"]}
    assert expected.nunique() > 2
    assert actual == pytest.approx(expected.to_dict())
    assert scores["accuracy_by_column"]["Camera Model"] == pytest.approx(
        accuracies.groupby(rows["Camera Model"]).mean().to_dict()
    )

    for metric in ("worst_group_accuracy", "macro_f1", "balanced_accuracy"):
        redomain.table(settings=settings | {"metric": metric, "group_by": "camera_model"})
        row = pd.read_csv("results/table1.csv").iloc[0]
        assert (row["mean"], row["missing"]) == (pytest.approx(scores[metric], abs=1e-4), 0)

    capsys.readouterr()
    app(["evaluate", model, "red.csv", "--group-by", "camera_model"], standalone_mode=False)
    output = capsys.readouterr().out
    assert f"Worst-group accuracy is {expected.min():.1f}%" in output
    assert all(f"\n{value} " in output for value in ("007", "1e3", "(empty)"))
    with pytest.raises(redomain.RedomainError, match="Did you mean 'Camera Model'"):
        redomain.evaluate(model, "red.csv", group_by="camera")

    manifest["split"] = np.where(manifest["domain"] == "red", "test", "train")
    manifest.to_csv("split.csv", index=False)
    test_scores = redomain.evaluate(model, "split.csv", group_by="camera_model")
    assert (test_scores["scored_split"], test_scores["groups"]) == ("test", scores["groups"])
