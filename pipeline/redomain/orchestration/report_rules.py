"""Input functions for workflow/rules/report.smk, which rebuild outdated tables and figures."""

import subprocess
from pathlib import Path

from redomain.orchestration.fork_server import format_launcher
from redomain.orchestration.job_submissions import format_command
from redomain.orchestration.snakemake_adapter import (
    FORCE_REBUILD_MARKER,
    SnakemakeAdapter,
    Wildcards,
    exit_on_user_error,
)
from redomain.planning import table_specs
from redomain.planning.jobs import Job, get_settings_file
from redomain.planning.plan import Plan, list_input_jobs
from redomain.planning.table_specs import REPORT, RUNS
from redomain.reporting import result_files
from redomain.reporting.result_files import ResultFiles
from redomain.utils.filesystem import make_writable


class ReportRules:
    """Decides which tables, figures and summaries (runs.csv and the report) are outdated.

    An up-to-date output gets no inputs. An outdated one gets `FORCE_REBUILD_MARKER` as an input.
    """

    def __init__(self, adapter: SnakemakeAdapter) -> None:
        self._adapter = adapter
        self._outdated_names: set[str] = set()
        self._had_report = False
        adapter.on_planned.append(self._remove_stale_files)

    def list_requested_files(self, _: Wildcards = None) -> list[str]:
        """Return the main file of each table and figure in the settings or on the command line."""
        names = self._list_requested_names(self._adapter.plan)
        return [str(table_specs.get_main_file(name)) for name in names]

    def build_command(self, subcommand: str, *arguments: str) -> str:
        """Return the shell command that runs redomain's `subcommand` with the current settings."""
        if self._adapter.is_remote_job:
            return "false"
        settings_file = get_settings_file(
            self._adapter.settings.user_values, self._adapter.plan.fetch
        )
        module = "write_report" if subcommand == "report" else subcommand
        launcher = format_launcher([f"redomain.commands.{module}"])
        return f"{launcher} {format_command(subcommand, *arguments, f'--config={settings_file}')}"

    def list_table_inputs(self, name: str) -> list[str]:
        """Return the input paths of table `name`; empty if its files match the current scores."""
        with exit_on_user_error():
            table, rows = table_specs.find_spec("table", name), self._adapter.plan.get_rows(name)
            inputs = self._list_inputs_if_outdated(name, list_input_jobs(table, rows))
            if inputs:  # the table's job also writes runs.csv
                result_files.check_result_files(self._adapter.plan, [RUNS])
        return inputs

    def list_figure_inputs(self, name: str) -> list[str]:
        """Return the input paths of figure `name`; empty if its files are up to date."""
        with exit_on_user_error():
            table, rows = table_specs.find_spec("figure", name), self._adapter.plan.get_rows(name)
            inputs = self._list_inputs_if_outdated(name, list_input_jobs(table, rows))
        reads_images = inputs and table.draw in ("model_features", "neighbours")
        return inputs + [row.runs[0].prepare_job.output for row in rows if reads_images]

    def list_summary_inputs(self, name: str) -> list[str]:
        """Return the input paths of `RUNS` or `REPORT`; empty if its files are up to date.

        Both summarise the existing results, so they run after every outdated table and figure.
        """
        pending_files = []
        for table_name in self._list_requested_names(self._adapter.plan):
            is_figure = table_specs.load_table_specs()[table_name].draw
            list_inputs = self.list_figure_inputs if is_figure else self.list_table_inputs
            if list_inputs(table_name):
                pending_files.append(str(table_specs.get_main_file(table_name)))
        with exit_on_user_error():
            inputs = self._list_inputs_if_outdated(name, [], is_forced=bool(pending_files))
        return inputs + pending_files

    def remove_outdated_files(self) -> None:
        """Delete the outputs that will be rebuilt, so that a failed run leaves no stale numbers."""
        for name in self._outdated_names:
            ResultFiles(name).remove()
        if self._outdated_names - {RUNS}:
            ResultFiles(REPORT).remove()

    def restore_report(self) -> None:
        """Rebuild the report if it was removed as outdated and was not a target of this run."""
        if self._had_report and self._outdated_names and not _has_report():
            subprocess.run(self.build_command("report"), shell=True, stdout=subprocess.DEVNULL)

    def _remove_stale_files(self, plan: Plan) -> None:
        """Delete the stale outputs that this run will not rebuild."""
        self._had_report = _has_report()
        names, targets = self._list_requested_names(plan), self._adapter.requested_targets
        if not targets or targets & {"all", "papers"}:
            names += [RUNS, REPORT]
        else:  # otherwise the check of runs.csv would plan the requested tables a second time
            for name in names:
                plan.get_rows(name)
        result_files.remove_stale_files(plan, [*names, *(Path(target).stem for target in targets)])

    def _list_requested_names(self, plan: Plan) -> list[str]:
        targets = self._adapter.requested_targets
        stems = {path.stem for path in map(Path, targets) if path.parent.name == "results"}
        names = [name for name in table_specs.load_table_specs() if name in stems]
        if "papers" in targets:
            all_names = [*table_specs.expand_all("table"), *table_specs.expand_all("figure")]
            return list(dict.fromkeys([*all_names, *names]))
        is_default = not targets or "all" in targets or (stems & {RUNS, "trials"} and not names)
        return list(dict.fromkeys([*plan.tables, *plan.figures, *names] if is_default else names))

    def _list_inputs_if_outdated(
        self, name: str, jobs: list[Job], is_forced: bool = False
    ) -> list[str]:
        plan = self._adapter.plan
        if plan.fetch:  # Snakemake refuses to replace a read-only file
            for file in ResultFiles(name).paths:
                make_writable(file)
        is_finished = not is_forced and all(map(self._adapter.is_finished, jobs))
        if is_finished and result_files.is_current(plan, name):
            return []
        result_files.check_result_files(plan, [name])
        self._outdated_names.add(name)
        return [str(FORCE_REBUILD_MARKER), *dict.fromkeys(job.output for job in jobs)]


def _has_report() -> bool:
    return ResultFiles(REPORT).main_file.exists()
