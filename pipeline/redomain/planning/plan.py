"""Expands settings and table specifications into rows of runs, and the jobs that they require."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from redomain.artifacts import job_keys, pretrained_weights
from redomain.artifacts.hashing import compute_digest
from redomain.config.settings import Overrides, Settings, parse_labeller, resolve_settings
from redomain.data import shortcut_lists
from redomain.data.benchmarks import find_benchmark
from redomain.data.listing import TEST_TARGET
from redomain.engine.groups import resolve_group_columns
from redomain.errors import RedomainError, build_unknown_name_error
from redomain.planning import table_specs
from redomain.planning.folds import Folds, resolve_targets
from redomain.planning.job_builder import JobBuilder, RunJobs
from redomain.planning.jobs import STATE_DIRECTORY, Job
from redomain.planning.table_specs import RowSpec, TableSpec

type RowKey = tuple[str, str, str]  # method, labeller, variant

# Holds a marker file for each table that was requested and has no output yet.
REQUESTED_DIRECTORY = STATE_DIRECTORY / "requested"
_ROW_SETTING_PREFIXES = (
    "domains",
    "labeller",
    "split.",
    "train.",
    "stage1.",
    "stage2.",
    "search.space.",
)


@dataclass(frozen=True)
class Row:
    """One method and its settings on one dataset, with a run for each target and seed."""

    spec: RowSpec
    method: str
    labeller: str
    data: Folds
    settings: Settings
    table_settings: Settings  # without this row's overrides
    targets: list[str]
    runs: list[RunJobs]

    @property
    def key(self) -> RowKey:
        """What identifies the row among those of its table and dataset."""
        return self.method, Path(self.labeller).name, self.spec.variant

    def list_absent_inputs(self) -> list[str]:
        """Describe each dataset and set of pretrained weights that has not been downloaded."""
        absent_images = [f"the images of {self.data.name}"] if self.data.is_absent else []
        initial_labeller = job_keys.get_initial_labeller(
            self.labeller, self.data.source_count, self.settings
        )
        labeller_options = (
            job_keys.get_labeller_options(labeller, self.settings)
            for labeller in (self.labeller, initial_labeller)
            if labeller
        )
        return absent_images + [
            f"the weights of {options['backbone']}"
            for options in (vars(self.settings.train), *labeller_options)
            if "backbone" in options
            and pretrained_weights.needs_download(options["backbone"], options["weights"])
        ]


class Plan:
    """The rows and jobs of the tables and figures. Each table is planned on first use.

    Args:
        settings: The resolved workflow settings, which hold the workflow directory.
        fetch: If false, nothing is downloaded, and jobs with absent inputs count as pending.
    """

    def __init__(self, settings: Settings, fetch: bool) -> None:
        self.settings, self.fetch, self.directory = settings, fetch, settings.directory
        self.jobs: dict[str, Job] = {}  # by output path; grows as tables are planned
        self.datasets: dict[str, Folds] = {}
        self._rows: dict[str, list[Row]] = {}
        self._offline_plans = {} if fetch else {compute_digest(settings.user_values): self}
        self.tables = _resolve_names("table", settings.tables)
        self.figures = _resolve_names("figure", settings.figures)

    def list_tables_in_use(self) -> list[str]:
        """Return the tables and figures in the settings, and those that were requested by name."""
        requested_names = (
            name
            for name in table_specs.load_table_specs()
            if (self.directory / table_specs.get_main_file(name)).exists()
            or (self.directory / REQUESTED_DIRECTORY / name).exists()
        )
        return list(dict.fromkeys([*self.tables, *self.figures, *requested_names]))

    def get_rows(self, name: str) -> list[Row]:
        """Return the distinct rows of the table or figure `name`, and add their jobs to `jobs`.

        Raises:
            RedomainError: The settings are invalid for it, or two different rows share a name.
        """
        if name not in self._rows:
            rows = (
                row
                for data, targets in self._select_targets(table_specs.load_table_specs()[name])
                for row in self._build_table_rows(name, data, targets)
            )
            distinct_rows: dict[tuple[Folds, RowKey], Row] = {}
            for row in rows:
                if distinct_rows.setdefault((row.data, row.key), row).runs != row.runs:
                    raise RedomainError(
                        f"In {name}, two rows have the same method, labeller and name: {row.key}. "
                        "Give one a different `name`."
                    )
            self._rows[name] = list(distinct_rows.values())
        return self._rows[name]

    def get_rows_without_download(self, name: str) -> list[Row]:
        """Return the rows of `name` for a read-only command, which must not download a dataset.

        Raises:
            RedomainError: A benchmark of the table has not been downloaded.
        """
        for data, _ in self._select_targets(table_specs.load_table_specs()[name]):
            if data.is_absent:
                raise RedomainError(
                    f"Result file names depend on the images, and those of {data.name} are not in "
                    f"{data.path}. Run `redomain download {data.name}`, or set data or data_dir."
                )
        return self.get_rows(name)

    def list_planned_rows(self) -> list[Row]:
        """Return the rows of every table that has been planned so far."""
        return [row for rows in self._rows.values() for row in rows]

    def log_data_summaries(self) -> None:
        """Log the summary of each planned dataset."""
        for data in self.datasets.values():
            data.log_summary()

    def get_dataset(self, data: str) -> Folds:
        """Return the cached folds of `data`, which is a benchmark name or a path."""
        if data not in self.datasets:
            settings = self.settings
            if (values := self._get_user_values(data)) != settings.user_values:
                settings = self.resolve_settings(values)
            self.datasets[data] = Folds(data, settings, self.fetch)
        return self.datasets[data]

    def build_row(
        self,
        data: Folds,
        method: str,
        labeller: str,
        settings: Settings,
        targets: list[str],
        seed_count: int | None = None,
    ) -> Row:
        """Build a row outside any table, for the first `seed_count` seeds (default: all)."""
        runs = [
            JobBuilder(data, settings, target, seed, self.jobs).build_run_jobs(method, labeller)
            for target in targets
            for seed in settings.seeds[:seed_count]
        ]
        return Row(RowSpec(method), method, labeller, data, settings, settings, targets, runs)

    def describe_absent_inputs(self) -> str | None:
        """Return a warning if absent inputs may make finished jobs count as pending, else None."""
        rows = self.list_planned_rows()
        absent_inputs = dict.fromkeys(name for row in rows for name in row.list_absent_inputs())
        if not absent_inputs:
            return None
        return (
            f"Not fetched yet: {', '.join(absent_inputs)}. Result file names depend on these "
            "inputs, so until they are fetched, results from another machine count as pending."
        )

    def get_known_rows(self, name: str) -> list[Row]:
        """Return the rows of a table that may have been built under other settings.

        Nothing is fetched. The list is empty if the current settings are invalid for the table.
        """
        if name in self._rows or (name in (*self.tables, *self.figures) and not self.fetch):
            return self.get_rows(name)
        try:
            return self.get_offline_plan(self.settings.user_values).get_rows(name)
        except RedomainError:
            return []

    def get_offline_plan(self, user_values: Overrides) -> Plan:
        """Return the cached plan of `user_values` in the same directory, which fetches nothing."""
        if (key := compute_digest(user_values)) not in self._offline_plans:
            self._offline_plans[key] = Plan(self.resolve_settings(user_values), fetch=False)
        return self._offline_plans[key]

    def resolve_settings(self, *layers: Overrides, benchmark: str | None = None) -> Settings:
        """Resolve other settings for the same workflow directory."""
        return resolve_settings(*layers, benchmark=benchmark, directory=self.directory)

    def list_runs(self, name: str) -> list[RunJobs]:
        """Return the runs of all rows of the table or figure `name`."""
        return [run for row in self.get_rows(name) for run in row.runs]

    def get_required_jobs(self, names: Iterable[str], known: bool = False) -> list[Job]:
        """Return the jobs whose outputs the tables and figures in `names` read.

        Args:
            names: Table and figure names.
            known: Whether to take the rows from `get_known_rows`, which fetches nothing.
        """
        get_rows = self.get_known_rows if known else self.get_rows
        return [
            job
            for name in names
            for job in list_input_jobs(table_specs.load_table_specs()[name], get_rows(name))
        ]

    def get_labels_job(self, labeller: str, target: str, seed: int) -> Job:
        """Return the stage-1 job for `target`, with the data and settings of `table1`.

        Raises:
            RedomainError: `labeller` or `target` is unknown.
        """
        selection = self._select_targets(table_specs.find_spec("table", "table1"))
        for data, targets in selection:
            if target in targets:
                settings = self._resolve_table_settings("table1", data)
                builder = JobBuilder(data, settings, target, seed, self.jobs)
                return builder.build_labels_job(parse_labeller(labeller))[0]
        valid_targets = (name for _, targets in selection for name in targets)
        raise build_unknown_name_error("target", target, valid_targets)

    def _select_row_specs(self, table: TableSpec) -> list[RowSpec]:
        specs = (self.settings.preset == "demo" and table.demo_rows) or table.rows
        methods = self.settings.methods if table.follows_methods else ["all"]
        return [spec for name in methods for spec in (specs if name == "all" else [RowSpec(name)])]

    def _select_targets(self, table: TableSpec) -> list[tuple[Folds, list[str]]]:
        """Return each dataset of `table` with its targets, restricted by the setting `targets`."""
        if not table.rows:
            return []
        data_setting = self.settings.data
        # A preset's `data` replaces a table's benchmarks, but not a user's directories.
        is_replaced = "data" in self.settings.user_values or all(map(find_benchmark, table.data))
        names = [data_setting] if data_setting and is_replaced else table.data
        datasets = [self.get_dataset(name) for name in names]
        if len({data.name for data in datasets}) < len(set(datasets)):
            raise RedomainError(
                f"Two of a table's datasets have the same name: {', '.join(names)}. Rename one."
            )
        if table.draws_shortcut:
            return list(map(self._select_shortcut_target, datasets))
        valid_targets = [target for data in datasets for target in data.targets]
        requested_targets = resolve_targets(self.settings.targets, valid_targets)
        selection = []
        for data in datasets:
            candidates = requested_targets or data.targets
            if targets := [target for target in candidates if target in data.targets]:
                selection.append((data, targets))
        if not table.shows_scores:
            data, targets = selection[0]
            return [(data, targets[:1])]
        return selection

    def _select_shortcut_target(self, data: Folds) -> tuple[Folds, list[str]]:
        """Return `data` or, if it has no test split, a list drawn from it, and its one target."""
        if not data.images:  # not downloaded, so any target stands for the pending runs
            return data, data.targets[:1]
        if not data.has_test_split:
            file = shortcut_lists.get_list_file(
                data.name, data.images, self.settings.shortcut_list, self.directory
            )
            data = self.get_dataset(str(file))
        return data, [TEST_TARGET]

    def _get_user_values(self, data: str) -> Overrides:
        """Return the user's settings for `data`. A drawn list has its own column names."""
        list_directory = (self.directory / shortcut_lists.DIRECTORY).resolve()
        is_shortcut_list = self.settings.resolve_path(data).resolve().is_relative_to(list_directory)
        return {
            key: value
            for key, value in self.settings.user_values.items()
            if not (is_shortcut_list and key.startswith("columns."))
        }

    def _resolve_table_settings(self, name: str, data: Folds) -> Settings:
        table = table_specs.load_table_specs()[name]
        protocol = table.protocol if self.settings.protocol else None
        plan_overrides = {"preset": self.settings.preset, "protocol": protocol}
        with _prefix_errors(name):
            return self.resolve_settings(
                table.settings,
                plan_overrides,
                self._get_user_values(data.setting),
                benchmark=data.benchmark_name,
            )

    def _build_table_rows(self, name: str, data: Folds, targets: list[str]) -> Iterator[Row]:
        table = table_specs.load_table_specs()[name]
        table_settings = self._resolve_table_settings(name, data)
        if table_settings.group_by and data.images:  # so that a wrong name fails before training
            columns = ["class_name", "domain", "group", "split", *data.images.metadata]
            with _prefix_errors(name):
                resolve_group_columns(table_settings.group_by, columns)
        if table.compare_with:
            with _prefix_errors(f"{name}, compare_with"):
                parse_labeller(table.compare_with)
        for spec in self._select_row_specs(table):
            with _prefix_errors(name):
                settings = table_settings
                if spec.settings:
                    settings = self.resolve_settings(
                        table_settings.user_values, spec.settings, benchmark=data.benchmark_name
                    )
                for key in spec.settings:
                    if not key.startswith(_ROW_SETTING_PREFIXES):
                        raise RedomainError(
                            f"A row cannot set {key}. Set it in the table's `settings`."
                        )
                method, labeller = settings.parse_method(
                    spec.method, table.labeller, data.source_count
                )
            is_optional = table.published and not table.follows_methods
            if is_optional and job_keys.lacks_images(method, settings):
                continue  # the table shows only its published figure
            seed_count = None if table.shows_scores else 1
            row = self.build_row(data, method, labeller, settings, targets, seed_count)
            yield replace(row, spec=spec, table_settings=table_settings)


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except RedomainError as error:
        raise RedomainError(f"In {location}: {error}") from None


def list_input_jobs(table: TableSpec, rows: Iterable[Row]) -> list[Job]:
    """Return the jobs of `rows` whose outputs the table or figure reads."""
    runs = [run for row in rows for run in row.runs]
    if table.shows_scores:
        return [run.evaluate_job for run in runs]
    if table.draw == "labeller_features":
        return [run.labels_job for run in runs]
    return [job for run in runs for job in (run.split_job, run.train_job)]


def collect_dependencies(jobs: Iterable[Job], only_pending: bool = False) -> list[Job]:
    """Return `jobs` and their transitive dependencies, in topological order.

    Args:
        jobs: The jobs to start from.
        only_pending: Whether to skip finished jobs, and dependencies that only they require.
    """
    visited_jobs: dict[Job, None] = {}

    def visit_job(job: Job) -> None:
        if job not in visited_jobs and not (only_pending and job.is_done):
            for dependency in job.dependencies:
                visit_job(dependency)
            visited_jobs[job] = None

    for job in jobs:
        visit_job(job)
    return list(visited_jobs)


def _resolve_names(kind: table_specs.Kind, names: Iterable[str]) -> list[str]:
    """Expand "all", reduce paths to their stems, validate the names and drop duplicates."""
    all_names = table_specs.expand_all(kind)
    resolved_names: list[str] = []
    for name in names:
        resolved_names += all_names if name == "all" else [Path(name).stem]
    for name in resolved_names:
        table_specs.find_spec(kind, name)
    return list(dict.fromkeys(resolved_names))
