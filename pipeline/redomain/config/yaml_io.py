"""Reading and writing settings as YAML files, `key=value` pairs and nested dictionaries."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from redomain.errors import RedomainError
from redomain.utils.filesystem import PathLike, write_text


class _TextLoader(yaml.SafeLoader):
    """Load scalars as strings: `007` and `no` can be names, and each setting has its own type."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                problem = f"{key.value} is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


_TextLoader.yaml_constructors = yaml.SafeLoader.yaml_constructors | {
    f"tag:yaml.org,2002:{tag}": yaml.SafeLoader.construct_yaml_str
    for tag in ("bool", "int", "float", "timestamp")
}


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings to dotted keys. "" and "null" become None, which means unset."""
    flattened = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flattened.update(flatten_settings(value, f"{prefix}{key}."))
        else:
            flattened[f"{prefix}{key}"] = None if str(value) in ("", "null") else value
    return flattened


def read_settings(path: PathLike) -> dict[str, Any]:
    """Read a YAML settings file as a dictionary with dotted keys."""
    return flatten_settings(read_nested_settings(path))


def read_nested_settings(path: PathLike) -> dict[str, Any]:
    """Read a YAML settings file, keeping its nesting and leaving scalars as strings.

    Raises:
        RedomainError: If the file is missing, is invalid YAML or is not a mapping.
    """
    if not Path(path).is_file():
        raise RedomainError(f"There is no settings file {path}. Check the path.")
    values = _parse_yaml(Path(path).read_bytes(), str(path)) or {}
    if not isinstance(values, dict):
        raise RedomainError(
            f"{path} must be a mapping. Write lines such as `preset: laptop`, with a colon."
        )
    return values


def write_settings(path: Path, values: Mapping[str, Any]) -> None:
    """Write `values` to `path` atomically, as YAML."""
    write_text(path, yaml.safe_dump(dict(values), allow_unicode=True, default_flow_style=None))


def parse_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse `--set` arguments. A value that starts with `[` is parsed as a YAML list."""
    values = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not separator:
            raise RedomainError(f"--set {pair} lacks a value. Write it as --set train.steps=100.")
        values[key.strip()] = _parse_yaml(text, f"--set {key}") if text.startswith("[") else text
    return flatten_settings(values)


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RedomainError(
            f"{origin}{line} is not valid YAML: {error.problem}. "
            "Write `key: value`, and indent with plain spaces."
        ) from None
    except yaml.YAMLError:
        raise RedomainError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None
