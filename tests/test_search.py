"""The random search: its distributions, jobs, selection rules and trials.csv."""

import math
import re
import shutil
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import pytest

import redomain
from helpers import TINY_SETTINGS, have_equal_weights, make_images, run_in_process
from redomain.artifacts.trial_files import rank_trials
from redomain.config.distributions import Choice, LogUniform
from redomain.config.search_space import build_search_space, list_trials
from redomain.config.settings import resolve_settings
from redomain.engine import model_io
from redomain.engine.predictor import Predictor
from redomain.engine.trainer import Trainer
from redomain.planning.plan import Plan
from redomain.planning.table_specs import TableSpec
from redomain.reporting.aggregation import aggregate_rows
from redomain.reporting.figures.trials import draw_trials

SETTINGS = TINY_SETTINGS | {
    "data": "shapes",
    "methods": "erm",
    "targets": "red",
    "seeds": [0],
    "train.steps": 4,
    "train.validate_every": 1,
    "split.near_duplicates": False,
}


@pytest.fixture
def trainings(images, tmp_path, monkeypatch):
    """Enter a workflow directory. Return the list to which each training appends its trainer."""
    shutil.copytree(images, tmp_path / "shapes")
    monkeypatch.chdir(tmp_path)
    trainers, fit = [], Trainer.fit

    def record_fit(trainer, *arguments):
        trainers.append(trainer)
        return fit(trainer, *arguments)

    monkeypatch.setattr(Trainer, "fit", record_fit)
    return trainers


def run_search(trial_count, **changes):
    """Return the only run, the table's text and trials.csv."""
    settings = SETTINGS | {"search.trial_count": trial_count} | changes
    (run,) = run_in_process(settings).list_runs("table1")
    return run, redomain.table(settings=settings), pd.read_csv("results/trials.csv")


def test_default_space_is_domainbeds_and_scales_with_the_preset():
    space = build_search_space(resolve_settings({"preset": "paper", "protocol": "htcl"}), "coral")
    assert space["train.lr"].list_extremes() == pytest.approx((1e-5, 10**-3.5), rel=1e-3)
    assert space["train.batch_size"].list_extremes() == (8, 45)
    assert space["stage2.coral.weight"] == LogUniform(0.1, 10)
    probe_space = build_search_space(resolve_settings({"preset": "probe"}), "erm")
    assert probe_space["train.lr"] == LogUniform(2e-4, 6.32e-3)


def test_explicit_settings_are_fixed_unless_given_a_distribution():
    values = {
        "train.dropout": 0.2,
        "train.lr": 0.01,
        "search": {"space": {"train.lr": "Choice(0.1, 0.2)", "stage2.mmd.weight": "Choice(1)"}},
    }
    space = build_search_space(resolve_settings(values), "coral")
    assert space["train.lr"] == Choice(0.1, 0.2)
    assert not {"train.dropout", "stage2.mmd.weight"} & space.keys()


def test_trials_are_seeded_and_independent_of_count_and_method():
    def draw_trials(count, method="coral", seed=0):
        settings = resolve_settings({"search.trial_count": count})
        return list_trials(settings, build_search_space(settings, method), seed)

    trials = draw_trials(400)
    assert trials[0].values["train.lr"] == resolve_settings().train.lr
    assert draw_trials(5) == trials[:5] != draw_trials(5, seed=1)
    assert draw_trials(5, "erm")[3].values.items() < trials[3].values.items()
    exponents = [math.log10(trial.values["stage2.coral.weight"]) for trial in trials]
    assert -1 <= min(exponents) < -0.95 < 0.95 < max(exponents) <= 1
    assert fmean(exponents) == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("search.space.train.rl", "Choice(1)", "Did you mean 'train.lr'"),
        ("search.space.train.lr", "0.1", "In search.space.train.lr: '0.1' is not a distribution"),
        ("search.space.train.lr", "Uniform(-1, 1)", "must be a number above 0"),
        ("search.space.train.steps", "Uniform(1, 9)", "PowerOfTwo for an integer"),
        ("search.space.train.image_size", "Choice(32)", "with a table's `sweep`"),
        ("search.space.seeds", "Choice(1)", "varies only"),
        ("search.space", "Choice(1)", "needs the key to vary"),
        ("search.trial_count", 0, "1 or more"),
    ],
)
def test_invalid_search_settings_are_rejected(key, value, message):
    with pytest.raises(redomain.RedomainError, match=message):
        resolve_settings({key: value})


def test_ranking_breaks_ties_by_loss_and_omits_diverged_trials():
    results = [(80, 0.2), (90, 0.5), (None, None), (90, 0.4), (90, 0.4)]
    records = [
        {"trial": index, "val_accuracy": accuracy, "val_loss": loss}
        | {"is_diverged": accuracy is None, "oracle_accuracy": None}
        for index, (accuracy, loss) in enumerate(results)
    ]
    assert rank_trials(records) == [3, 4, 1, 0]


def test_search_reuses_trials_and_ignores_the_target(trainings, monkeypatch):
    run_search(1)
    scored_models, initialise = [], Predictor.__init__

    def record_model(predictor, file, *arguments):
        scored_models.append(str(file))
        initialise(predictor, file, *arguments)

    monkeypatch.setattr(Predictor, "__init__", record_model)
    first_run, _, first_trials = run_search(3)
    assert len(trainings) == 3  # trial 0 is the unsearched run
    run, text, trials = run_search(5)
    assert len(trainings) == 5
    assert scored_models == [first_run.train_job.output, run.train_job.output]
    assert "best of 5 trials by source validation" in text
    assert "ORACLE" not in text
    assert trials["oracle_accuracy"].isna().all()
    assert list(trials["val_accuracy"][:3]) == list(first_trials["val_accuracy"])
    assert list(trials["train.lr"]) == [trainer.settings.lr for trainer in trainings]

    (selected,) = trials[trials["is_selected"]].to_dict("records")
    assert selected["val_accuracy"] == trials["val_accuracy"].max()
    assert model_io.read_header(Path(run.train_job.output))["train"]["lr"] == selected["train.lr"]
    assert pd.read_csv("results/runs.csv")["val_accuracy"][0] == selected["val_accuracy"]
    assert all(file.is_symlink() for file in Path("results/trial_models").iterdir())
    (curves,) = Path("results/curves").iterdir()  # those of the earlier runs are deleted
    header = model_io.read_header(Path(run.train_job.output))
    expected_losses = [entry["val_loss"] for entry in header["history"]]
    assert list(pd.read_csv(curves / "history.csv")["val_loss"]) == pytest.approx(expected_losses)

    redomain.clean(settings=SETTINGS | {"search.trial_count": 5}, delete=True, all_unused=True)
    assert len(list(Path("results/trials").iterdir())) == 5
    assert len(list(Path("results/models").iterdir())) == 2  # trial 0 and the selected trial

    # In a new directory, so that the trials run again beside other target images.
    model, directory = Path(run.train_job.output).absolute(), Path("other")
    shutil.copytree("shapes", directory / "shapes")
    make_images(directory / "shapes", per_class=12, seed=1, domains=["red"])
    monkeypatch.chdir(directory)
    other_run, _, other_trials = run_search(5)
    assert len(trainings) == 10
    assert other_run.evaluate_job.output != run.evaluate_job.output
    assert have_equal_weights(other_run.train_job.output, model)
    assert other_trials.drop(columns="train_seconds").equals(trials.drop(columns="train_seconds"))


def test_diverged_trials_are_recorded_unless_all_diverge(trainings):
    diverging = {"train.optimizer": "sgd", "train.lr": 1e30}
    _, text, trials = run_search(2, **diverging, **{"search.space.train.lr": "Choice(0.01)"})
    assert list(trials["status"]) == ["diverged", "finished"]
    assert list(trials["is_selected"]) == [False, True]
    assert "1 of 2 trials diverged" in text
    assert not list(Path("results/checkpoints").glob(".*"))
    with pytest.raises(redomain.RedomainError, match="All 2 trials of erm diverged"):
        run_search(2, **diverging)


def test_leave_one_domain_out_trains_only_the_winner_on_all_sources(trainings):
    changes = {"methods": "coral", "search.selection": "leave_one_domain_out"}
    _, _, trials = run_search(2, **changes)
    assert [trainer.objective.task.domain_count for trainer in trainings] == [1, 1, 1, 1, 2]
    assert trainings[-1].settings.lr == trials["train.lr"][trials["val_accuracy"].idxmax()]
    shutil.rmtree("shapes/blue")
    with pytest.raises(redomain.RedomainError, match="target red leaves 1"):
        Plan(resolve_settings(SETTINGS, changes, {"search.trial_count": 2}), False).get_rows(
            "table1"
        )


def test_oracle_selects_by_the_target_and_says_so(trainings):
    _, text, trials = run_search(3, **{"search.selection": "oracle"})
    assert "ORACLE SELECTION" in text
    assert re.search(r"\\caption\{.*ORACLE", Path("results/table1.tex").read_text())
    assert "search.selection=oracle" in pd.read_csv("results/table1.csv")["settings"][0]
    assert pd.read_csv("results/runs.csv")["target_accuracy"][0] == trials["oracle_accuracy"].max()


def test_early_dropping_takes_a_third_of_the_steps(trainings):
    _, _, trials = run_search(6, **{"search.drop_early": True, "train.steps": 6})
    assert [trainer.steps for trainer in trainings] == [1] * 6 + [6]
    assert sorted(trials["status"]) == ["dropped"] * 5 + ["finished"]
    assert trials["steps"].sum() == 6 * 6 / 3
    (accuracy,) = trials["screening_accuracy"][trials["is_selected"]]
    assert accuracy == trials["screening_accuracy"].max()

    changes = {"search.trial_count": 6, "search.drop_early": True, "train.steps": 6}
    rows = Plan(resolve_settings(SETTINGS, changes), fetch=False).get_rows("table1")
    (results,) = aggregate_rows(TableSpec(), rows)
    panels = {axes.get_xlabel(): axes for axes in draw_trials(results).axes}
    points = [point for series in panels["train.lr"].collections for point in series.get_offsets()]
    expected = zip(
        trials["train.lr"], trials["val_accuracy"].fillna(trials["screening_accuracy"]), strict=True
    )
    assert np.allclose(sorted(map(tuple, points)), sorted(expected), atol=1e-4, rtol=0)


def test_labellers_with_equal_domains_share_one_training(trainings):
    files = [file.relative_to("shapes") for file in Path("shapes").glob("[bg]*/*/*")]
    rows = pd.DataFrame({"path": files, "domain": [file.parts[0] for file in files]})
    rows.to_csv("same.csv", index=False)
    methods = "coral+given,coral+same.csv,coral+random"
    runs = run_in_process(SETTINGS | {"methods": methods}).list_runs("table1")
    given, same, random = (Path(run.train_job.output) for run in runs)
    assert len(trainings) == 2
    assert have_equal_weights(given, same)
    assert not have_equal_weights(given, random)
    assert model_io.read_header(same)["labeller"] == "same.csv"
