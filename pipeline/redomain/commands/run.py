"""Runs the whole pipeline through Snakemake."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from redomain.config import yaml_io
from redomain.config.settings import Overrides, is_labels_file
from redomain.data.benchmarks import locate_data, to_data_setting
from redomain.errors import RedomainError
from redomain.kinds import PositiveInt, coerce_value
from redomain.locations import WORKFLOW
from redomain.orchestration import supervisor
from redomain.planning.jobs import LOG_DIRECTORY, get_settings_file
from redomain.planning.plan_loader import LAST_SETTINGS_FILE, load_plan
from redomain.planning.table_specs import REPORT, RUNS
from redomain.reporting.dry_run import render_dry_run
from redomain.reporting.result_files import check_result_files
from redomain.reporting.tables import TableRenderer
from redomain.utils.filesystem import PathLike
from redomain.utils.progress import log_debug, log_info, log_warning


def run(
    data: PathLike | None = None,
    workdir: PathLike = ".",
    preset: str | None = None,
    methods: str | Sequence[str] | None = None,
    targets: str | Sequence[str] | None = None,
    seeds: str | Sequence[int] | None = None,
    settings: Overrides | None = None,
    cores: int | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    config: PathLike | None = None,
) -> str:
    """Update the tables, figures, runs.csv and report.html in `workdir`/results.

    Args:
        data: A benchmark name, an image directory or a manifest.
        workdir: The directory that contains data/ and results/. Created if missing.
        preset: The name of a preset.
        methods: The rows of Table 1, as a sequence or comma-separated.
        targets: The domains to hold out, as a sequence or comma-separated.
        seeds: The random seeds, as a sequence or comma-separated.
        settings: Setting overrides. The named arguments take precedence.
        cores: The maximum number of cores. Defaults to all.
        dry_run: Whether to only list the pending trainings.
        overwrite: Whether to replace result files that redomain did not write.
        config: A YAML file of settings, which `settings` overrides. Defaults to params.yaml, if
            `data` is None and `workdir` is the current directory.

    Returns:
        The tables as text or, with `dry_run`, the pending trainings.

    Raises:
        RedomainError: If a setting is invalid or a job fails.
    """
    named_settings = {
        "data": data,
        "preset": preset,
        "methods": methods,
        "targets": targets,
        "seeds": seeds,
    }
    config = config or _find_params_file(data, Path(workdir))
    overrides = yaml_io.read_settings(config) if config else {}
    log_debug(f"Settings from {config or 'no file'}: {overrides}")
    overrides |= yaml_io.flatten_settings(settings or {})
    overrides |= {key: value for key, value in named_settings.items() if value is not None}
    overrides = {
        key: _make_paths_absolute(key, value)
        for key, value in overrides.items()
        if value is not None
    }
    core_limit = coerce_value("cores", cores, PositiveInt) if cores is not None else "all"

    Path(workdir).mkdir(parents=True, exist_ok=True)
    with load_plan(workdir, overrides, fetch=not dry_run) as plan:
        for name in (*plan.tables, *plan.figures):  # raise input errors before Snakemake starts
            plan.get_rows(name)
        log_debug(f"Planned {len(plan.jobs):,} jobs in {workdir}, preset {plan.settings.preset}")
        if dry_run:
            plan.log_data_summaries()
            return render_dry_run(plan)
        check_result_files(plan, [*plan.tables, *plan.figures, RUNS, REPORT], overwrite)
        overrides = plan.settings.user_values
        config_file = get_settings_file(overrides, write=True, directory=plan.directory)
        arguments = [
            f"--snakefile={WORKFLOW / 'Snakefile'}",
            f"--configfile={config_file}",
            f"--cores={core_limit}",
            "--quiet=all",
        ]
        log_debug(f"Running `snakemake {shlex.join(arguments)}`")
        if not supervisor.run_snakemake(arguments, plan.directory):
            raise RedomainError(
                f"Some jobs failed; `redomain status` shows why, from "
                f"{plan.directory / LOG_DIRECTORY}. The same command retries them, and "
                "`redomain table` shows the runs that finished."
            )
        yaml_io.write_settings(plan.directory / LAST_SETTINGS_FILE, overrides)  # even if idle
        renderers = (TableRenderer(name, plan.get_rows(name)) for name in plan.tables)
        return "\n".join(
            table.to_text() for renderer in renderers for table in renderer.build_measured_tables()
        )


def _find_params_file(data: PathLike | None, workdir: Path) -> Path | None:
    """Return params.yaml if it exists, `data` is None and `workdir` is the current directory."""
    file = workdir / "params.yaml"
    if not file.is_file():
        return None
    # Paths in params.yaml are relative to `workdir`, but are resolved from the current directory.
    if data is None and workdir.samefile("."):
        log_info(f"Settings come from {file}, and then from the options.")
        return file
    log_warning(f"{file} is not read, since DATA or --workdir is given. --config {file} reads it.")
    return None


def _make_paths_absolute(key: str, value: Any) -> Any:
    """Make the paths in a setting's `value` absolute, since the jobs run in `workdir`."""
    if key == "data":
        locate_data(setting := to_data_setting(value))
        return setting
    if key == "methods":
        rows = (row.partition("+") for row in coerce_value(key, value, tuple[str, ...]))
        return [
            method + separator + _make_paths_absolute("labeller", labeller)
            for method, separator, labeller in rows
        ]
    is_path = (
        key == "data_dir"
        or (key == "labeller" and is_labels_file(str(value)))
        or (key.endswith(".weights") and value not in ("pretrained", "random"))
    )
    return str(Path(str(value).strip()).expanduser().absolute()) if is_path else value
