"""Trains and scores one trial of a random search. Only `oracle` selection reads the target."""

import json
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from redomain.artifacts import headers, parquet
from redomain.artifacts.header_types import ModelHeader, TrialRecord
from redomain.artifacts.trial_files import TrialFiles, rank_trials
from redomain.config.search_space import Trial, build_search_space, list_trials
from redomain.config.settings import Overrides
from redomain.data.dataset import Dataset, select_sources
from redomain.engine import model_io
from redomain.engine.predictor import open_predictor
from redomain.engine.trainer import DivergenceError
from redomain.errors import RedomainError
from redomain.steps.train import train
from redomain.utils.filesystem import get_lock_file, open_scratch_directory, write_text
from redomain.utils.progress import log_info


@dataclass
class TrialRunner:
    """Runs the trials of one method, split and labels file, in the workflow directory.

    The attributes other than `files` are the arguments of `train`.
    """

    data: str
    split: Path
    labels: Path
    method: str
    overrides: Overrides
    scratch: Path
    files: TrialFiles

    def __post_init__(self) -> None:
        self._dataset = Dataset(self.data, self.overrides)
        self.settings = self._dataset.settings
        self._rows, self._split_header = parquet.read_table(self.split, "split")

    @cached_property
    def trials(self) -> list[Trial]:
        """All trials at full length, by index."""
        space = build_search_space(self.settings, self.method)
        return list_trials(self.settings, space, self._split_header["seed"])

    def run_planned_trial(self, index: int) -> None:
        """Run the job of trial `index`: with `search.drop_early`, only its screening."""
        self.run_trial(replace(self.trials[index], is_screening=self.settings.search.drop_early))

    def run_trial(self, trial: Trial) -> TrialRecord:
        """Return the record of `trial`. Unless it exists, train and score the trial first."""
        record_file = self.files.get_record_file(trial)
        with open_scratch_directory(record_file, self.scratch) as scratch_directory:
            if record := self.files.read_record(trial):
                return record
            record = TrialRecord(
                trial=trial.index,
                settings=trial.values,
                is_diverged=False,
                val_accuracy=None,
                val_loss=None,
                oracle_accuracy=None,
                steps=0,
                train_seconds=0.0,
            )
            try:
                self._score_trial(trial, record, scratch_directory)
                outcome = f"validation {record['val_accuracy']:.1f}%"
            except DivergenceError as error:
                record["is_diverged"], outcome = True, f"diverged by step {error.step:,}"
                record["steps"] += error.step
            content = json.dumps(headers.add_format_fields("trial", record), indent=2)
            write_text(record_file, content + "\n")
        log_info(f"{self.method}, trial {trial.index}: {outcome}")
        self.delete_unselected_models()
        return record

    def train_model(self, trial: Trial) -> Path:
        """Return the model of `trial` on all source domains, and train it unless it exists."""
        return self._train(trial, self.split, self.files.get_model_file(trial))

    def delete_unselected_models(self) -> None:
        """Delete the models of the finished trials, except those of the best one and trial 0."""
        records = filter(None, map(self.files.read_record, self.trials))
        for index in set(rank_trials(records)[1:]) - {0}:
            self.files.get_model_file(self.trials[index]).unlink(missing_ok=True)

    def _score_trial(self, trial: Trial, record: TrialRecord, scratch_directory: Path) -> None:
        """Fill in the accuracies, steps and duration of `record`."""
        selection = "source_validation" if trial.is_screening else self.settings.search.selection
        if selection == "leave_one_domain_out":
            self._score_left_out_domains(trial, record, scratch_directory)
            return
        if trial.is_screening:  # its model is deleted with the scratch directory
            model = self._train(trial, self.split, scratch_directory / "screening.safetensors")
        else:
            model = self.train_model(trial)
        validation = _add_training_cost(record, model)["final_validation"]
        record["val_accuracy"], record["val_loss"] = validation["accuracy"], validation["loss"]
        if selection == "oracle":
            rows = self._select_oracle_rows()
            record["oracle_accuracy"] = self._compute_accuracy(model, rows, scratch_directory)

    def _score_left_out_domains(
        self, trial: Trial, record: TrialRecord, scratch_directory: Path
    ) -> None:
        """Train without each source domain in turn, and score on all images of that domain."""
        accuracies = []
        for index, (_, rows) in enumerate(select_sources(self._rows).groupby("domain")):
            remaining = self._rows.drop(rows.index)
            if not {"train", "val"} <= set(remaining["role"]):  # as with one validation domain
                continue
            split = scratch_directory / f"split-{index}.parquet"
            parquet.write_table(split, "split", remaining, self._split_header)
            model = self._train(trial, split, scratch_directory / f"model-{index}.safetensors")
            _add_training_cost(record, model)
            accuracies.append(self._compute_accuracy(model, rows, scratch_directory))
        if not accuracies:
            raise RedomainError(
                "search.selection is leave_one_domain_out, but leaving out any source domain "
                "leaves no training or no validation image. Set it to source_validation."
            )
        record["val_accuracy"] = fmean(accuracies)

    def _select_oracle_rows(self) -> pd.DataFrame:
        """Return the target's images that the split does not test on, or else its test images."""
        rows = self._rows
        is_unused = rows["domain"].isin([self._split_header["target"]]) & (rows["role"] == "unused")
        return rows[is_unused if is_unused.any() else rows["role"] == "test"]

    def _train(self, trial: Trial, split: Path, out: Path) -> Path:
        settings: dict[str, Any] = {
            **self.overrides,
            **trial.build_overrides(self.settings.train),
            "search.trial_count": 1,
        }
        scratch = self.scratch if out == self.files.default_model else None
        try:
            return train(
                self.data, out, split, self.labels, self.method, settings, scratch, overwrite=True
            )
        except DivergenceError:  # nothing will resume from its checkpoint
            shutil.rmtree(get_lock_file(out, scratch).parent, ignore_errors=True)
            raise

    def _compute_accuracy(self, model: Path, rows: pd.DataFrame, scratch_directory: Path) -> float:
        with open_predictor(model, self.settings.compute) as predictor:
            pixels = self._dataset.load_pixels(rows["path"], predictor.size, scratch_directory)
            predictions = predictor.classify_cached(pixels, pd.factorize(rows["domain"])[0])
        is_correct = predictions["prediction"].to_numpy() == rows["class_name"].to_numpy()
        return 100 * float(is_correct.mean())


def _add_training_cost(record: TrialRecord, model: Path) -> ModelHeader:
    """Add the steps and duration of `model` to `record`, and return the model's header."""
    header = model_io.read_header(model)
    record["steps"] += header["steps"]
    record["train_seconds"] = round(record["train_seconds"] + header["train_seconds"], 1)
    return header
