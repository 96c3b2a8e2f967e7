"""Selects the best trial of a random search, and writes its model as the run's model."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from redomain.artifacts.header_types import SearchSummary, TrialRecord
from redomain.artifacts.trial_files import rank_trials
from redomain.config.search_space import count_finalists
from redomain.engine.model_copies import copy_model
from redomain.engine.trainer import DivergenceError
from redomain.errors import RedomainError
from redomain.steps.trial import TrialRunner
from redomain.utils.filesystem import open_scratch_directory
from redomain.utils.progress import log_info, log_warning


def select_trial(runner: TrialRunner, out: Path) -> Path:
    """Write the best trial's model to `out`, with every trial's record in the header's `search`.

    It runs the trials that have no record, and trains the selected model if it is not on disk.

    Raises:
        RedomainError: Every trial diverged.
    """
    search = runner.settings.search
    with open_scratch_directory(out, runner.scratch):
        screening = [
            runner.run_trial(replace(trial, is_screening=True))
            for trial in (runner.trials if search.drop_early else ())
        ]
        records = {record["trial"]: record for record in _run_full_trials(runner, screening)}
        index, model = _train_best_model(runner, records)
        summary: SearchSummary = {
            "selection": search.selection,
            "selected_trial": index,
            "trials": list(records.values()),
            "screening": screening,
        }
        copy_model(model, out, {"search": summary})
        runner.delete_unselected_models()
        if index != 0:  # a later search with more trials reads the model through this link
            model.unlink(missing_ok=True)
            model.symlink_to(os.path.relpath(out, model.parent))
    log_info(f"{runner.method}: selected trial {index} of {len(runner.trials)}")
    return out


def _run_full_trials(runner: TrialRunner, screening: list[TrialRecord]) -> Iterator[TrialRecord]:
    """Yield the record of every trial or, after `screening`, of the finalists.

    A finalist that diverges is replaced by the next trial in the ranking.
    """
    if not screening:
        yield from map(runner.run_trial, runner.trials)
        return
    remaining_count = count_finalists(len(runner.trials))
    for index in rank_trials(screening):
        yield (record := runner.run_trial(runner.trials[index]))
        remaining_count -= not record["is_diverged"]
        if not remaining_count:
            return


def _train_best_model(runner: TrialRunner, records: dict[int, TrialRecord]) -> tuple[int, Path]:
    """Return the index and model of the best trial, and mark better ones that diverge now."""
    for index in rank_trials(records.values()):
        try:
            return index, runner.train_model(runner.trials[index])
        except DivergenceError as error:  # under leave_one_domain_out, it trains on new data
            log_warning(f"Trial {index} is not selected: {error}")
            records[index]["is_diverged"] = True
    raise RedomainError(
        f"All {len(runner.trials)} trials of {runner.method} diverged. Lower train.lr, or the "
        "ranges in search.space."
    )
