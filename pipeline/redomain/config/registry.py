"""Discovers methods and labellers, and parses their options without importing torch.

`NAME.py`, in `methods/`, `labellers/` or the user's `custom/`, is a method if it defines a class
called NAME (case-insensitive), and a labeller if it defines `divide`. The keyword-only arguments of
that class's `__init__`, or of `divide`, are the settings `stage2.NAME.*` or `stage1.NAME.*`. A
labeller that depends on another names it in `STARTS_FROM` or `SHARES_SETTINGS_WITH`, so that the
other is part of its cache key. A method that needs no discovered domains sets
`COMPARES_DOMAINS = False`. `SEARCH_SPACE` maps options to their distributions in a random search.
"""

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, Literal, get_args, get_origin

from redomain import custom, kinds
from redomain.config.distributions import Choice, Distribution, PowerOfTwo, parse_distribution
from redomain.errors import RedomainError, build_unknown_name_error
from redomain.locations import PACKAGE
from redomain.utils.progress import log_debug

Kind = Literal["method", "labeller"]
_RENAMED_KINDS = {
    "Count": "PositiveInt",
    "Several": "IntAtLeastTwo",
    "Whole": "NonNegativeInt",
    "Pixels": "ImageSize",
    "Positive": "PositiveFloat",
    "Share": "UnitInterval",
}
_OPTION_KINDS = {kind.__name__: kind for kind in (bool, int, float, str)} | {
    name: getattr(kinds, name) for name in (*_RENAMED_KINDS.values(), "Weight")
}
_SEQUENCE_PATTERN = re.compile(r"tuple\[(\w+), \.\.\.\]|(?:list|Sequence)\[(\w+)\]")


@dataclass(frozen=True)
class Plugin:
    """A method or labeller, as parsed from its source file.

    Attributes:
        module: The importable module name.
        attribute: The name of the method's class or the labeller's function.
        option_types: The type of each keyword-only option.
        defaults: The default of each option.
        constants: The module-level assignments of literals.
        search_space: The distribution of each option that a random search varies.
    """

    module: str
    attribute: str
    option_types: dict[str, Any]
    defaults: dict[str, Any]
    constants: dict[str, Any]
    search_space: dict[str, Distribution]

    @property
    def is_custom(self) -> bool:
        return self.module.startswith(f"{custom.__name__}.")

    def load(self) -> Any:
        """Import the module, and return the class or function."""
        log_debug(f"Loading {self.module}.{self.attribute}")
        return getattr(import_module(self.module), self.attribute)


def list_plugins(kind: Kind) -> dict[str, Plugin]:
    """Return the valid plugins of `kind`, by name."""
    return {
        name: plugin
        for name, plugin in _discover_plugins(kind).items()
        if isinstance(plugin, Plugin)
    }


@custom.cache
def _discover_plugins(kind: Kind) -> dict[str, Plugin | str]:
    """Map each name to its plugin or, for an invalid file, to an error message to raise on use."""
    plugins: dict[str, Plugin | str] = {}
    for package, directory in {
        f"{kind}s": PACKAGE / f"{kind}s",
        "custom": custom.get_directory(),
    }.items():
        for file in sorted(directory.glob("[a-zA-Z]*.py")):
            plugin: Plugin | str | None
            try:
                plugin = _parse_plugin(f"redomain.{package}.{file.stem}", file, kind)
            except RedomainError as error:
                plugin = str(error)
            if plugin and file.stem.lower() in plugins:
                plugin = f"{file} has the name of another {kind}. Rename it."
            if plugin:
                plugins[file.stem.lower()] = plugin
    return plugins


def find_plugin(kind: Kind, name: str) -> Plugin:
    """Return the plugin called `name`.

    Raises:
        RedomainError: If `name` is unknown or its source file is invalid.
    """
    if (plugin := _discover_plugins(kind).get(name)) is None:
        error = build_unknown_name_error(kind, name, list_plugins(kind))
        raise RedomainError(f"{error} Put custom {kind}s in {custom.get_directory()}.")
    if isinstance(plugin, str):
        raise RedomainError(plugin)
    return plugin


def raise_if_invalid(kind: Kind, name: str) -> None:
    """Raise RedomainError if the source file of `name` is invalid. Ignore an unknown `name`."""
    if name in _discover_plugins(kind):
        find_plugin(kind, name)


def _parse_plugin(module: str, file: Path, kind: Kind) -> Plugin | None:
    try:
        body = ast.parse(file.read_bytes(), file).body
    except SyntaxError as error:
        raise RedomainError(f"{file}, line {error.lineno}: {error.msg}. Correct it.") from None
    expected_name = file.stem.replace("_", "").lower() if kind == "method" else "divide"
    definitions = [node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    matches = (node for node in definitions if node.name.replace("_", "").lower() == expected_name)
    if not (node := next(matches, None)):
        return None
    assignments = {
        ast.unparse(item.targets[0] if isinstance(item, ast.Assign) else item.target): item.value
        for item in body
        if isinstance(item, ast.Assign | ast.AnnAssign)
    }
    constants = {
        name: value.value for name, value in assignments.items() if isinstance(value, ast.Constant)
    }
    plugin = Plugin(module, node.name, {}, {}, constants, {})
    for function in [node, *node.body]:
        if isinstance(function, ast.FunctionDef) and function.name in ("divide", "__init__"):
            arguments = function.args
            for option, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
                with _locate_errors(file, option.lineno):
                    parsed = _parse_option(option, default)
                plugin.option_types[option.arg], plugin.defaults[option.arg] = parsed
    if search_space := assignments.get("SEARCH_SPACE"):
        with _locate_errors(file, search_space.lineno):
            plugin.search_space.update(_parse_search_space(search_space, plugin.option_types))
    return plugin


@contextmanager
def _locate_errors(file: Path, line_number: int) -> Iterator[None]:
    try:
        yield
    except RedomainError as error:
        raise RedomainError(f"{file}, line {line_number}: {error}") from None


def _parse_option(option: ast.arg, default: ast.expr | None) -> tuple[Any, Any]:
    """Return the type and the default of a keyword-only argument."""
    annotation = ast.unparse(option.annotation) if option.annotation else ""
    if sequence := _SEQUENCE_PATTERN.fullmatch(annotation):
        annotation = sequence[1] or sequence[2]
    if annotation in _RENAMED_KINDS:
        raise RedomainError(
            f"redomain.kinds has no {annotation}. Write {_RENAMED_KINDS[annotation]} instead."
        )
    if sequence and isinstance(default, ast.Tuple | ast.List):
        has_literal_default = all(map(_is_literal, default.elts))
    else:
        has_literal_default = not sequence and _is_literal(default)
    if annotation not in _OPTION_KINDS or not has_literal_default:
        raise RedomainError(
            f"{option.arg} needs a plain default, and one of the types {', '.join(_OPTION_KINDS)}. "
            "For a list, write for example `tuple[int, ...] = (1, 2)`."
        )
    kind, value = _OPTION_KINDS[annotation], ast.literal_eval(default or "")
    if not sequence:
        return kind, value
    list_kind = GenericAlias(list, kind)  # which keeps duplicates, as in layer widths (256, 256)
    return list_kind, kinds.coerce_value(option.arg, value, list_kind)


def _parse_search_space(node: ast.expr, option_types: dict[str, Any]) -> dict[str, Distribution]:
    """Parse the value of `SEARCH_SPACE`, and check that every sample is a valid option value."""
    if not isinstance(node, ast.Dict) or not all(map(_is_literal, node.keys)):
        raise RedomainError(
            'SEARCH_SPACE must be a dict literal, such as {"weight": LogUniform(0.1, 10)}.'
        )
    search_space = {}
    for key, value in zip(node.keys, node.values, strict=True):
        if (option := str(ast.literal_eval(key or ""))) not in option_types:
            raise build_unknown_name_error("SEARCH_SPACE option", option, option_types)
        search_space[option] = parse_distribution(ast.unparse(value))
        check_distribution(f"{option} in SEARCH_SPACE", search_space[option], option_types[option])
    return search_space


def check_distribution(name: str, distribution: Distribution, kind: Any) -> None:
    """Raise RedomainError unless every sample is valid for the setting `name` of type `kind`."""
    base_type = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    numeric_types = (int, float) if isinstance(distribution, PowerOfTwo) else (float,)
    if not isinstance(distribution, Choice) and base_type not in numeric_types:
        raise RedomainError(
            f"{name} cannot take the samples of {distribution}. "
            "Use Choice, or PowerOfTwo for an integer."
        )
    for extreme in distribution.list_extremes():
        kinds.coerce_value(name, extreme, kind)


def _is_literal(default: ast.expr | None) -> bool:
    return isinstance(
        default.operand if isinstance(default, ast.UnaryOp) else default, ast.Constant
    )
