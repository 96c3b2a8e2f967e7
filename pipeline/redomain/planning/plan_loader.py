"""Loads the plan of the workflow that last ran in a directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from redomain import custom
from redomain.config import yaml_io
from redomain.config.settings import Overrides, resolve_settings
from redomain.errors import RedomainError
from redomain.planning.jobs import STATE_DIRECTORY
from redomain.planning.plan import Plan
from redomain.utils.filesystem import PathLike

LAST_SETTINGS_FILE = STATE_DIRECTORY / "last-settings.yaml"


def read_latest_settings(workdir: PathLike) -> Overrides:
    """Return the settings of the last workflow run in `workdir`, or params.yaml if it is newer.

    Raises:
        RedomainError: Neither file exists.
    """
    files = [
        file
        for name in ("params.yaml", LAST_SETTINGS_FILE)
        if (file := Path(workdir, name)).exists()
    ]
    if not files:
        raise RedomainError(f"No workflow has run in {workdir}. Set --workdir to its directory.")
    return yaml_io.read_settings(max(files, key=lambda file: file.stat().st_mtime_ns))


@contextmanager
def load_plan(workdir: PathLike, settings: Overrides | None, fetch: bool = True) -> Iterator[Plan]:
    """Yield the plan of `workdir`, whose custom/ is in use inside the context.

    Args:
        workdir: The workflow directory.
        settings: The overrides to plan with. None uses `read_latest_settings`.
        fetch: Whether to allow downloads. Result file names depend on the pretrained weights, so
            locating results may require them.

    Raises:
        RedomainError: `workdir` is not a directory, or the settings are invalid.
    """
    overrides = read_latest_settings(workdir) if settings is None else settings
    if not (directory := Path(workdir)).is_dir():
        raise RedomainError(f"There is no directory {workdir}. Set --workdir to the workflow's.")
    with custom.use_workflow_directory(directory):
        yield Plan(resolve_settings(overrides, directory=directory), fetch)
