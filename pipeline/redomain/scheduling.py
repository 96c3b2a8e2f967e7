"""The function that a project's Snakefile imports."""

from collections.abc import Mapping
from typing import Any

from redomain.config import yaml_io
from redomain.orchestration.snakemake_adapter import exit_on_user_error


def with_params(file: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in `file`, overridden by `config` from Snakemake's command line."""
    with exit_on_user_error():
        return yaml_io.read_settings(file) | yaml_io.flatten_settings(config)
