"""Logging and progress reporting, both on standard error.

Messages go to the logger "redomain", whose level is INFO unless REDOMAIN_LOG_LEVEL sets another.
It has its own handler and does not propagate, so a root handler does not duplicate its lines.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence, Set, Sized
from contextlib import nullcontext
from functools import cache
from statistics import median
from typing import Any, Literal
from weakref import WeakSet

LOG_LEVEL_VARIABLE = "REDOMAIN_LOG_LEVEL"
LOG_INTERVAL_SECONDS = 20
BAR_DELAY_SECONDS = 1.0  # a shorter task shows no bar
_BAR_REFRESH_SECONDS = 0.2
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n:,}/{total:,} {unit}{postfix}"
_LOG_LEVELS = ("debug", "info", "warning", "error")
_MAX_JOB_FRACTION = 0.9  # so that a job that exceeds the median duration has time remaining

logger = logging.getLogger("redomain")
_open_bars: WeakSet[Any] = WeakSet()


class _StderrHandler(logging.Handler):
    """Write to the current `sys.stderr`, which may have been redirected since the import."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Debug: " if record.levelno <= logging.DEBUG else ""
        # Open progress bars are erased before the line and redrawn after it.
        with _load_bar_class().external_write_mode(sys.stderr) if _open_bars else nullcontext():
            # A single write, so that the lines of parallel jobs do not interleave.
            sys.stderr.write(f"{prefix}{self.format(record)}\n")
            sys.stderr.flush()


def _configure_logger() -> None:
    logger.addHandler(_StderrHandler())
    logger.propagate = False
    level = os.environ.get(LOG_LEVEL_VARIABLE) or "info"
    if level.lower() not in _LOG_LEVELS:
        log_warning(
            f"Ignoring {LOG_LEVEL_VARIABLE}={level}. Choose from: {', '.join(_LOG_LEVELS)}."
        )
        level = "info"
    if logger.level == logging.NOTSET:  # keep a level that the caller set before the import
        logger.setLevel(level.upper())


def set_log_level(level: Literal["debug", "info", "warning", "error"]) -> None:
    """Set the log level of this process and, through the environment, of its child processes."""
    logger.setLevel(level.upper())
    os.environ[LOG_LEVEL_VARIABLE] = level


def log_debug(message: str) -> None:
    """Log a line that only `--verbose` shows."""
    logger.debug(message, stacklevel=2)


def log_info(message: str) -> None:
    """Log a line that `--quiet` suppresses."""
    logger.info(message, stacklevel=2)


def log_warning(message: str) -> None:
    """Log a line that `--quiet` does not suppress."""
    logger.warning(message, stacklevel=2)


def log_error(error: BaseException) -> None:
    """Log a fatal error as one line, preceded by its traceback under `--verbose`."""
    close_progress_bars()
    logger.debug(f"{type(error).__name__} was raised", exc_info=error, stacklevel=2)
    logger.error(f"Error: {error}", stacklevel=2)  # last, since `redomain status` shows that line


def format_duration(seconds: float) -> str:
    """Format `seconds` in s, min or h, depending on its magnitude."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@cache
def _load_bar_class() -> Any:
    from tqdm import tqdm

    class ProgressBar(tqdm):
        monitor_interval = 0  # `Progress` triggers each refresh, so no monitor thread is needed

    # The default is a multiprocessing lock, whose semaphore would leak at the CLI's `os._exit`.
    ProgressBar.set_lock(threading.RLock())
    return ProgressBar


def _is_stderr_terminal() -> bool:
    try:  # tqdm cannot draw on a pseudo-terminal that has no size
        return os.get_terminal_size(sys.stderr.fileno()).columns > 0
    except AttributeError, OSError, ValueError:
        return False


def close_progress_bars() -> None:
    """Erase the bars of interrupted tasks."""
    while _open_bars:
        _open_bars.pop().close()


class Progress:
    """Report a task's completed count and estimated remaining time, at level INFO.

    On a terminal this is a bar, which is erased when the count reaches `total` or the object is
    garbage-collected. Otherwise it is a log line, at most once per `LOG_INTERVAL_SECONDS`.

    Args:
        name: The label of the task.
        total: The count at completion.
        unit: The plural noun for what is counted.
        allow_bar: If false, log lines even on a terminal.
    """

    def __init__(self, name: str, total: int, unit: str, allow_bar: bool = True) -> None:
        self.name, self.total, self.unit = name, total, unit
        self._uses_bar = allow_bar and _is_stderr_terminal()
        self._bar: Any = None
        self._initial_count: int | None = None
        self._reported_count = 0
        self._start_time = self._report_time = time.monotonic()

    def update(self, completed_count: int, note: str = "", partial_count: float = 0) -> None:
        """Record the cumulative `completed_count`, and report it if a report is due.

        Args:
            completed_count: Includes any units that were completed before resuming.
            note: Text to show after the count.
            partial_count: The sum of the completed fractions of unfinished units.
        """
        now = time.monotonic()
        if self._initial_count is None:  # work done before resuming is excluded from the rate
            self._initial_count = self._reported_count = completed_count
            self._start_time = now
        if completed_count == self.total:  # "0 s left" would ignore what follows, such as scoring
            self.close()
            return
        if completed_count == self._reported_count or now - self._report_time < self._interval:
            return
        count = completed_count + partial_count
        seconds_per_unit = (now - self._start_time) / (count - self._initial_count)
        remaining = f"{format_duration(seconds_per_unit * (self.total - count))} left"
        details = f"{note}, {remaining}" if note else remaining
        if not self._uses_bar:
            log_info(f"{self.name}: {completed_count:,}/{self.total:,} {self.unit}, {details}")
        elif logger.isEnabledFor(logging.INFO):
            self._draw_bar(completed_count, details)
        self._report_time, self._reported_count = now, completed_count

    def close(self) -> None:
        """Erase the bar, if one is shown."""
        if self._bar is not None:
            _open_bars.discard(self._bar)
            self._bar.close()
            self._bar = None

    @property
    def _interval(self) -> float:
        if not self._uses_bar:
            return LOG_INTERVAL_SECONDS
        return BAR_DELAY_SECONDS if self._bar is None else _BAR_REFRESH_SECONDS

    def _draw_bar(self, completed_count: int, details: str) -> None:
        if self._bar is not None:
            self._bar.n = completed_count
            self._bar.set_postfix_str(details)
            return
        self._bar = _load_bar_class()(
            desc=self.name,
            total=self.total,
            initial=completed_count,
            unit=self.unit,
            postfix=details,
            bar_format=_BAR_FORMAT,
            file=sys.stderr,
            leave=False,
            dynamic_ncols=True,
        )
        _open_bars.add(self._bar)


def track_batches[Batch: Sized](name: str, batches: Sequence[Batch]) -> Iterator[Batch]:
    """Yield `batches`, and report the number of images that the caller has processed."""
    progress, image_count = Progress(name, sum(map(len, batches)), "images"), 0
    for batch in batches:
        progress.update(image_count)
        yield batch
        image_count += len(batch)
    progress.close()


def log_job_counts(labellings: Sized, trainings: Sized) -> None:
    """Log the numbers of pending labelling and training jobs, omitting a zero."""
    counts = {"labelling": len(labellings), "training": len(trainings)}
    phrases = (f"{count:,} {kind}{'s' * (count > 1)}" for kind, count in counts.items() if count)
    log_info(f"Workflow: {' and '.join(phrases)} to do")


class WorkflowProgress:
    """Report labelling and training jobs separately, since their durations differ widely."""

    def __init__(self, labellings: Set[str], trainings: Set[str]) -> None:
        self._labellings, self._trainings = labellings, trainings
        self._labelling_progress = self._create_progress(labellings, "labellings")
        self._training_progress = self._create_progress(trainings, "trainings")
        self._start_times: dict[str, float] = {}
        self._durations: dict[str, float] = {}
        self.update(set(), set())

    def update(self, started: Set[str], done: Set[str]) -> None:
        """Record the jobs that have `started` and those that are `done`, and report if due."""
        now = time.monotonic()
        for job in started | done:
            self._start_times.setdefault(job, now)
        for job in done - self._durations.keys():
            self._durations[job] = now - self._start_times[job]
            if job in self._labellings:  # labellings run first, so restart the training timer
                self._training_progress = self._create_progress(self._trainings, "trainings")
        self._report_jobs(self._labelling_progress, self._labellings, now)
        self._report_jobs(self._training_progress, self._trainings, now)

    @staticmethod
    def _create_progress(jobs: Set[str], unit: str) -> Progress:
        # The jobs write to the same terminal from other processes, which would corrupt a bar.
        return Progress("Workflow", len(jobs), unit, allow_bar=False)

    def _report_jobs(self, progress: Progress, jobs: Set[str], now: float) -> None:
        """Count each running job as its elapsed time divided by the median duration."""
        durations = [self._durations[job] for job in jobs & self._durations.keys()]
        running = (jobs & self._start_times.keys()) - self._durations.keys()
        median_duration = median(durations or [0])
        fractions = [
            min((now - self._start_times[job]) / median_duration, _MAX_JOB_FRACTION)
            for job in running
            if median_duration
        ]
        progress.update(len(durations), partial_count=sum(fractions))


_configure_logger()
