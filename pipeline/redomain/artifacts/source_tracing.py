"""A digest of the code that a job runs, the same on every machine and Python version."""

import ast
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from redomain import custom
from redomain.artifacts.hashing import compute_digest, hash_file, hash_files_cached
from redomain.errors import RedomainError
from redomain.locations import PACKAGE
from redomain.utils.filesystem import load_or_compute

# Editing these cannot change a result, except through values and content that are hashed anyway.
_NEUTRAL_MODULES = {
    "redomain",
    "redomain.custom",
    "redomain.data.benchmarks",
    "redomain.data.quality_report",
    "redomain.data.limits",
    "redomain.artifacts.hashing",
    "redomain.artifacts.pretrained_weights",
    "redomain.errors",
    "redomain.utils.filesystem",
    "redomain.artifacts.job_keys",
    "redomain.kinds",
    "redomain.artifacts.overwrite",
    "redomain.config.distributions",
    "redomain.config.registry",
    "redomain.utils.progress",
    "redomain.config.settings",
    "redomain.artifacts.source_tracing",
    "redomain.data.download",
}
_PARSER_SHA256 = hash_file(__file__)
_DYNAMIC_IMPORT_PATTERN = re.compile(rb"\b(importlib|runpy|__import__|exec\(|sys\.path|addsitedir)")
_INSTALLED_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
_MODULE_SUFFIXES = (".py", *EXTENSION_SUFFIXES)


@dataclass(frozen=True)
class _Module:
    digest: str
    imports: list[str]  # may also name attributes and libraries
    is_user_code: bool = False
    search_directories: frozenset[Path] = frozenset()  # that it may add to sys.path


@custom.cache
def compute_source_digest(*modules: str) -> str:
    """Return a digest of `modules`, and of what they import from redomain and the user's code.

    Comments, docstrings and layout do not count. With any of the user's code, the data files in
    custom/ and in the user's packages count too, since nothing tells which of them it opens.

    Raises:
        RedomainError: One of `modules` does not exist.
    """
    search_directories: frozenset[Path] = frozenset()
    for name in modules:
        if not _read_module(name, search_directories):
            raise RedomainError(f"The module {name} has no source file. Restore it.")
    while True:
        traced = _trace_imports(modules, search_directories)
        added = [module.search_directories for module in traced.values()]
        if (extended := search_directories.union(*added)) == search_directories:
            break
        search_directories = extended
    has_user_code = any(module.is_user_code for module in traced.values())
    return compute_digest(
        {name: module.digest for name, module in traced.items()},
        _hash_files(custom.get_directory(), custom.list_data_files()) if has_user_code else {},
    )


def _trace_imports(modules: Iterable[str], directories: frozenset[Path]) -> dict[str, _Module]:
    found: dict[str, _Module | None] = {}
    pending = list(modules)
    while pending:
        if (name := pending.pop()) not in found and name not in _NEUTRAL_MODULES:
            found[name] = module = _read_module(name, directories)
            pending += [name.rpartition(".")[0]] if "." in name else []  # Python imports it first
            pending += module.imports if module else []
    return {name: module for name, module in found.items() if module}


@custom.cache
def _read_module(name: str, search_directories: frozenset[Path]) -> _Module | None:
    if not (file := _find_module_file(name, search_directories)):
        return None
    source = file.read_bytes()
    digest, imports, literals = _parse_cached(name, file, source)
    is_custom = name.startswith(f"{custom.__name__}.")
    if not is_custom and file.is_relative_to(PACKAGE):
        return _Module(
            digest, [imported for imported in imports if imported.startswith("redomain.")]
        )

    custom.watch_module(name, file)
    if file.stem == "__init__":
        siblings = sorted(path for path in file.parent.glob("[!.]*") if path.is_file())
        # `import *` loads the submodules that __all__ names.
        imports += [f"{name}.{path.stem}" for path in siblings if path.stem in literals]
        if not is_custom:
            data_files = [path for path in siblings if path.suffix != ".py"]
            digest = compute_digest(digest, _hash_files(file.parent, data_files))
    if not _DYNAMIC_IMPORT_PATTERN.search(source):
        return _Module(digest, imports, is_user_code=True)
    # Any string literal may name a module, or a directory of modules.
    imports += [*custom.list_modules(), *(text for text in literals if _is_module_name(text))]
    bases = (custom.get_directory().parent, file.parent)
    paths = (base / text for base in bases for text in literals)
    return _Module(digest, imports, True, frozenset(filter(os.path.isdir, paths)))


def _is_module_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _parse_cached(name: str, file: Path, source: bytes) -> tuple[str, list[str], list[str]]:
    """Return the syntax tree's digest, the imports and the short string literals.

    Every job needs them, so they are kept on disk.
    """
    module_parts = name.split(".") + ["__init__"] * (file.stem == "__init__")
    source_sha256 = hashlib.sha256(source).hexdigest()

    def parse_source() -> tuple[str, list[str], list[str]]:
        try:
            tree = ast.parse(source, file)
        except SyntaxError:  # an extension module, or a file whose import will report the error
            return source_sha256, [], []
        values = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        literals = [v for v in values if isinstance(v, str) and re.fullmatch(r"[ -~]{1,200}", v)]
        return compute_digest(_serialise(tree)), list(_list_imports(tree, module_parts)), literals

    key = compute_digest(module_parts, source_sha256, _PARSER_SHA256)
    return load_or_compute(f"syntax/{key}.json", parse_source)


def _list_imports(tree: ast.AST, module_parts: list[str]) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = module_parts[: -node.level] if node.level else []
            origin = ".".join(filter(None, [*package, node.module]))
            yield from (origin, *(f"{origin}.{alias.name}" for alias in node.names))


def _serialise(node: Any) -> Any:
    """Unlike ast.dump, this omits empty fields, such as those that a newer Python adds."""
    if isinstance(node, list):
        return [_serialise(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant | ast.MatchSingleton):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = ((name, _serialise(value)) for name, value in ast.iter_fields(node))
        return [type(node).__name__, {name: value for name, value in fields if value}]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _find_module_file(name: str, search_directories: frozenset[Path]) -> Path | None:
    """Return None for the standard library, an installed library, or a name that is no module."""
    top_level, *parts = name.split(".")
    if name.startswith(f"{custom.__name__}."):
        roots, parts = [custom.get_directory()], parts[1:]
    elif top_level == "redomain":
        roots = [PACKAGE]
    else:
        roots = _find_user_roots(top_level, search_directories)
    for path in (root.joinpath(*parts) for root in roots):
        for file in (path / "__init__.py", *(Path(f"{path}{end}") for end in _MODULE_SUFFIXES)):
            if file.is_file():
                return file
    return None


def _find_user_roots(top_level: str, search_directories: frozenset[Path]) -> list[Path]:
    """Return the directories of a top-level package, or a module's file without its suffix."""
    if top_level in ("", "__main__", *sys.stdlib_module_names):
        return []
    # A job has the workflow directory on its path, and the process that plans it may not.
    custom_directory = custom.get_directory()
    directories = [custom_directory.parent, custom_directory, *sorted(search_directories)]
    local_spec = PathFinder.find_spec(top_level, list(map(str, directories)))
    spec = local_spec if local_spec and local_spec.origin else find_spec(top_level) or local_spec
    if spec is None:
        return []
    roots = [*map(Path, spec.submodule_search_locations or [])]
    roots = roots or [Path(spec.origin or top_level).with_name(top_level)]
    return [root for root in roots if _INSTALLED_DIRECTORY_NAMES.isdisjoint(root.parts)]


def _hash_files(directory: Path, files: list[Path]) -> dict[str, str]:
    paths = [file.relative_to(directory).as_posix() for file in files]
    return dict(zip(paths, hash_files_cached(directory, paths) if paths else [], strict=True))
