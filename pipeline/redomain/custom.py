"""A user's own methods, labellers and tables: the files in `custom/` of the workflow directory.

Its Python files are imported as `redomain.custom.NAME`, so they can import each other.
"""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

TABLE_SUFFIXES = (".yaml", ".yml")
_IGNORED_PATH = re.compile(r"(^|/)(\.|__pycache__/)|~$")  # hidden files, bytecode and backups
__path__: list[str] = []
_workflow_directory = ContextVar("workflow_directory", default=".")
_caches: list[Any] = []
_file_mtimes: list[tuple[Path, int | None]] = []
_watched_modules: dict[str, tuple[Path, int | None]] = {}


@contextmanager
def use_workflow_directory(directory: Path) -> Iterator[None]:
    """In this context and thread, use custom/ of `directory`, not of the current directory."""
    with _workflow_directory.set(str(directory)):
        yield


def get_directory() -> Path:
    """Return the absolute path of custom/, which may not exist."""
    return Path(_workflow_directory.get(), "custom").absolute()


def list_data_files() -> list[Path]:
    """Return the files that the user's code may open: all but code, tables and READMEs."""
    tables = {file for file in get_directory().glob("*") if file.suffix.lower() in TABLE_SUFFIXES}
    files = (file for file in _list_files() if file not in tables and file.stem != "README")
    return [file for file in files if file.suffix not in (".py", ".ipynb")]


def list_modules() -> list[str]:
    """Return the import name of every Python file in custom/."""
    paths = (file.relative_to(get_directory()) for file in _list_files() if file.suffix == ".py")
    names = (".".join([__name__, *path.with_suffix("").parts]) for path in paths)
    return [name.removesuffix(".__init__") for name in names]


def watch_module(name: str, file: Path) -> None:
    """Make `refresh` notice a change in a user's module, which may lie outside custom/."""
    _watched_modules[name] = (file, _get_mtime(file))


def _list_files() -> list[Path]:
    root = get_directory()
    tree = root.walk(follow_symlinks=True)
    files = (directory / name for directory, _, names in tree for name in names)
    return sorted(file for file in files if not _IGNORED_PATH.search(str(file.relative_to(root))))


def _get_mtime(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.exists() else None


def cache[Function: Callable[..., Any]](function: Function) -> Function:
    """Cache `function` by workflow directory and arguments, until `refresh` clears it."""
    _caches.append(cached := functools.cache(lambda _directory, *arguments: function(*arguments)))

    @functools.wraps(function)
    def call_cached(*arguments: Any) -> Any:
        return cached(_workflow_directory.get(), *arguments)

    return cast(Function, call_cached)


def refresh() -> None:
    """Drop cached results and imported modules if the user's files or directory have changed.

    A notebook outlives such changes, and must not plan with the old files.
    """
    file_mtimes = [(file, _get_mtime(file)) for file in _list_files()]
    has_module_changed = any(_get_mtime(file) != mtime for file, mtime in _watched_modules.values())
    if file_mtimes == _file_mtimes and not has_module_changed:
        return
    _file_mtimes[:], __path__[:] = file_mtimes, [str(get_directory())]
    for cached in _caches:
        cached.cache_clear()
    stale_modules = [name for name in sys.modules if name.startswith(f"{__name__}.")]
    for name in stale_modules + list(_watched_modules) * has_module_changed:
        sys.modules.pop(name, None)
    _watched_modules.clear()
    importlib.invalidate_caches()
