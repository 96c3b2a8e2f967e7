"""The Typer application, its global options and the parameters that its commands share."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import redomain
from redomain.config import yaml_io
from redomain.errors import RedomainError
from redomain.utils.filesystem import get_cache_directory
from redomain.utils.progress import log_debug, set_log_level

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

DATA_HELP = "A benchmark's name, a directory of domain/class/image or class/image, or a manifest"
Data = Annotated[str, Argument(help=f"{DATA_HELP}; or what `prepare` wrote.")]
Images = Annotated[Path, Argument(help="An image, a directory of any layout, or a manifest.")]
Out = Annotated[Path, Option(help="The file to write.")]
Preset = Annotated[str | None, Option(help="demo, probe, laptop, accurate or paper.")]
SettingPairs = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="KEY=VALUE", help="Change a setting, as in train.steps=100. Repeatable."
    ),
]
Config = Annotated[Path | None, Option(help="A YAML file of settings, such as params.yaml.")]
Scratch = Annotated[Path | None, Option(help="The checkpoint directory. Default: that of --out.")]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="Skip unreadable images, and record their paths.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an output of other inputs, or of another program.")
]


def collect_settings(
    config: Path | None,
    preset: str | None,
    pairs: list[str] | None,
    skip_unreadable: bool = False,
    out: Path | None = None,
) -> dict[str, Any]:
    """Merge the `config` file, the named options and the `--set` pairs, in increasing precedence.

    Raises:
        RedomainError: If `out`, the command's output path, is the `config` file.
    """
    if config and out:
        from redomain.artifacts.overwrite import check_output_path

        check_output_path(out, [config])
    options = {
        key: value
        for key, value in {"preset": preset, "skip_unreadable": skip_unreadable}.items()
        if value
    }
    file_settings = yaml_io.read_settings(config) if config else {}
    cli_settings = options | yaml_io.parse_pairs(pairs or [])
    if config:
        log_debug(f"Settings from {config}: {file_settings}")
    log_debug(f"Settings from the command line: {cli_settings}")
    return file_settings | cli_settings


@app.callback(invoke_without_command=True)
def handle_global_options(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Show the version.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Log only warnings and errors.")] = False,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Also log debug messages and error tracebacks.")
    ] = False,
    source: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Train image classifiers that work on domains they never saw."""
    if version:
        print(redomain.__version__)
        raise typer.Exit
    if quiet and verbose:
        raise RedomainError("--quiet and --verbose are mutually exclusive. Give only one.")
    if quiet or verbose:
        if context.invoked_subcommand is None:
            context.fail("Missing command.")
        set_log_level("warning" if quiet else "debug")
    log_debug(
        f"redomain {redomain.__version__}, Python {sys.version.split()[0]} ({sys.executable}), "
        f"command {context.invoked_subcommand}, PID {os.getpid()}, cache {get_cache_directory()}"
    )
    if source:  # MODULES=DIGEST, set by the workflow: the digest is part of the job's cache key
        from redomain.artifacts.source_tracing import compute_source_digest
        from redomain.orchestration import supervisor

        if supervisor.SUPERVISOR_VARIABLE in os.environ:
            supervisor.exit_with_supervisor()
        modules, expected_digest = source.split("=")
        if compute_source_digest(*modules.split(",")) != expected_digest:
            raise RedomainError("redomain's source changed during the workflow. Run it again.")
