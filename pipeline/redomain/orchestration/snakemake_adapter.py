"""Exposes the plan to workflow/rules: each job's inputs, command and resources.

This is the only module that uses Snakemake's internals. Check it when upgrading Snakemake.
It runs inside Snakemake, whose current directory is the workflow directory.
"""

import atexit
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import joblib

from redomain.artifacts.hashing import compute_digest, hash_file
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.config import yaml_io
from redomain.config.settings import Settings, resolve_settings
from redomain.errors import RedomainError
from redomain.orchestration import dvc_backup, fork_server, supervisor
from redomain.orchestration.job_submissions import (
    SHORT_GROUP,
    JobSubmission,
    assign_group,
    build_submission,
)
from redomain.planning import history, table_specs
from redomain.planning.jobs import (
    CACHE_STEPS,
    OUTPUT_PATTERNS,
    SCRATCH_DIRECTORY,
    STATE_DIRECTORY,
    WORKFLOW_LOCK,
    Job,
    get_settings_file,
)
from redomain.planning.plan import Plan, collect_dependencies
from redomain.planning.plan_loader import LAST_SETTINGS_FILE
from redomain.planning.table_specs import REPORT, RUNS
from redomain.reporting.html import list_template_files
from redomain.reporting.result_files import PLAN, check_result_files
from redomain.reporting.staleness import compute_definition_digest
from redomain.utils.filesystem import (
    create_lock,
    get_lock_file,
    is_lock_held,
    make_writable,
    write_text,
)
from redomain.utils.progress import WorkflowProgress, log_error, log_info, log_job_counts

# Rewritten on every invocation, so any output that has it as an input is outdated.
FORCE_REBUILD_MARKER = STATE_DIRECTORY / "force-rebuild"
_SUBMISSION_DIRECTORY = STATE_DIRECTORY / "submissions"
Wildcards = Any


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """On `RedomainError` or `OSError`, log the message and exit the process with status 1."""
    try:
        yield
    except (RedomainError, OSError) as error:
        log_error(error)
        os._exit(1)  # Snakemake would wrap any exception in a traceback


def _log_absent_inputs(plan: Plan) -> None:
    if warning := plan.describe_absent_inputs():
        log_info(warning)


class _AlwaysEmptySet(set[str]):
    """Replaces the DAG's forced files, to which Snakemake adds every target of a cluster job."""

    def update(self, *_: object) -> None:
        pass


class SnakemakeAdapter:
    """Provides the input and resource functions of the rules. Snakefiles know it as `flow`.

    Args:
        config: Snakemake's `config`, which holds the setting overrides.
        workflow: Snakemake's `workflow` object.
    """

    def __init__(self, config: Mapping[str, Any], workflow: Any) -> None:
        self._config, self._workflow = config, workflow
        self._cpu_count: int = joblib.cpu_count()  # within this process's affinity and quota
        self._submissions: dict[str, JobSubmission] = {}
        self._long_job_outputs: dict[str, set[str]] = {"labels": set(), "train": set()}
        self.on_planned: list[Callable[[Plan], None]] = []  # called if the workflow will execute
        if not self.is_remote_job:
            supervisor.exit_with_dvc()
        fork_server.start_on_demand()
        workflow.register_resource("local_cpus", self._cpu_count)
        workflow.register_resource("group_slots", 1)
        workflow.resourcescope(group_slots="local")  # a limit on each submission

    @cached_property
    def settings(self) -> Settings:
        """The settings resolved from `config`."""
        with exit_on_user_error():
            return resolve_settings(self._config)

    @cached_property
    def plan(self) -> Plan:
        """The plan. If jobs will execute, the first access also acquires the workflow lock."""
        # Lazy, because Snakemake does not expose the dry-run flag while it parses the Snakefile.
        will_execute = self._workflow.executor_plugin is not None and not self._workflow.dryrun
        will_execute &= not self.is_remote_job
        with exit_on_user_error():
            plan = Plan(self.settings, fetch=will_execute)
            if will_execute:
                self._acquire_workflow_lock()
                for callback in self.on_planned:
                    callback(plan)
                if self._is_local:
                    supervisor.supervise_jobs()
            elif self._workflow.dryrun:  # at exit, to follow Snakemake's job counts
                atexit.register(_log_absent_inputs, plan)
            write_text(FORCE_REBUILD_MARKER, str(time.time_ns()))
        return plan

    def labels(self, labeller: str, target: str, seed: int = 0) -> Callable[[Wildcards], str]:
        """Return an input function that gives another Snakefile the path of a labels file.

        Each argument may contain `{wildcards}` of the rule that uses the function.

        Args:
            labeller: The labeller's name.
            target: The held-out domain.
            seed: The seed of the split and the labeller.
        """

        def get_labels_file(wildcards: Wildcards) -> str:
            labeller_name, target_name, seed_text = (
                str(template).format(**wildcards) for template in (labeller, target, seed)
            )
            with exit_on_user_error():
                return self.plan.get_labels_job(labeller_name, target_name, int(seed_text)).output

        return get_labels_file

    # Functions for the rules in steps.smk.

    def build_input_function(self, step: str) -> Callable[[Wildcards], list[str]]:
        """Return the input function of the rule for `step`.

        A finished job has no inputs, so neither a timestamp nor a missing cache can rerun it.
        """

        def list_inputs(wildcards: Wildcards) -> list[str]:
            if self.is_remote_job:
                return self._list_remote_inputs(step, wildcards.name)
            job = self._find_job(step, wildcards.name)
            if job is None or self.is_finished(job):
                self._clear_metadata(OUTPUT_PATTERNS[step].format(name=wildcards.name))
                return []
            if self.plan.fetch:  # Snakemake refuses to replace a read-only file
                make_writable(Path(job.output))
            if job.is_long_running and not job.selects_trial:
                self._long_job_outputs["labels" if step == "labels" else "train"].add(job.output)
            return [
                dependency.output
                for dependency in job.dependencies
                if dependency.step != "features" or self._has_features_rule
            ]

        return list_inputs

    def build_submission_getter(self, step: str, field: str) -> Callable[[Wildcards], Any]:
        """Return a function from a job's wildcards to `field` of its `JobSubmission`."""
        return lambda wildcards: getattr(self._get_submission(step, wildcards.name), field)

    def get_local_cpu_count(self, wildcards: Wildcards, threads: int) -> int:
        """Return a job's `local_cpus` resource, so that `--cores` cannot oversubscribe the CPUs."""
        return min(threads, self._cpu_count) if self._is_local else 0

    # Functions for the rules in stages.smk, which are DVC's stages.

    def build_stage_input_function(self, step: str) -> Callable[[Wildcards], list[str]]:
        """Return an input function that lists the outputs of `step` for the configured tables."""

        def list_step_outputs(_: Wildcards) -> list[str]:
            jobs = self._collect_all_jobs()
            if step in CACHE_STEPS:
                results = (job for job in jobs if job.step not in CACHE_STEPS)
                pending_jobs = (job for job in results if not self.is_finished(job))
                jobs = list({needed: None for job in pending_jobs for needed in job.dependencies})
            elif self.plan.fetch:  # DVC requires the directory, even if empty
                for name in (step, *["trial"] * (step == "train")):
                    Path(OUTPUT_PATTERNS[name]).parent.mkdir(exist_ok=True)
            return [job.output for job in jobs if job.step == step]

        return list_step_outputs

    def write_plan(self, _: Wildcards) -> list[str]:
        """Fetch data and weights, and write results/plan.json, on which DVC's stages depend.

        Returns:
            An empty list, since Snakemake calls this as an input function.
        """
        outputs = sorted(job.output for job in self._collect_all_jobs())
        names = [*self.plan.tables, *self.plan.figures]
        modules = (f"redomain.commands.{name}" for name in ("table", "figure", "write_report"))
        report_digest = compute_digest(
            [compute_definition_digest(self.plan, name) for name in names],
            table_specs.load_table_specs(),
            compute_source_digest(*modules),
            list(map(hash_file, list_template_files())),
        )
        order = [self.settings.methods, self.settings.targets, self.settings.labeller]
        if self.plan.fetch:
            with exit_on_user_error():  # fail early: the stages that write these files run last
                check_result_files(self.plan, [*names, RUNS, REPORT, PLAN])
            content = {"jobs": outputs, "order": order, "report": report_digest}
            write_text(Path("results/plan.json"), json.dumps(content, indent=2) + "\n")
        return []

    # Workflow state.

    def start_workflow(self) -> None:
        """Handle termination signals, record the settings and plan, and report progress."""
        supervisor.stop_jobs_on_termination()
        if self._is_local:
            # With a rate limit, each finished job adds a timer that reschedules all ready jobs
            # every second, so the scheduler's time grows with the square of the job count.
            self._workflow.scheduler.job_rate_limiter = None
        yaml_io.write_settings(LAST_SETTINGS_FILE, self.settings.user_values)
        history.record_plan(self.plan)
        if any(self._long_job_outputs.values()):
            self.plan.log_data_summaries()
            log_job_counts(self._long_job_outputs["labels"], self._long_job_outputs["train"])
            threading.Thread(target=self._report_progress, daemon=True).start()

    def is_finished(self, job: Job) -> bool:
        """Return whether `job` is done, and neither it nor any dependency is forced to rerun."""
        return job.is_done and not self._will_rerun(job)

    @property
    def requested_targets(self) -> set[str]:
        """The rule names and file paths on Snakemake's command line."""
        return set(map(str, self._workflow.dag_settings.targets))

    @property
    def is_remote_job(self) -> bool:
        """Whether this is the child Snakemake process of a cluster job or a user's `run:` block."""
        return not self._workflow.is_main_process

    @property
    def _is_local(self) -> bool:
        return self._workflow.local_exec and not self.is_remote_job

    @cached_property
    def _has_features_rule(self) -> bool:
        """A user's Snakefile may omit the rule. Each job then computes the features it lacks."""
        outputs = (output for rule in self._workflow.rules for output in rule.output)
        return OUTPUT_PATTERNS["features"] in (re.sub(",.*}", "}", output) for output in outputs)

    def _clear_metadata(self, output: str) -> None:
        """Without the default profile, Snakemake would rerun a job whose input list changed."""
        if len(self._workflow.dag_settings.rerun_triggers) > 1:
            self._workflow.persistence.cleanup_metadata(output)

    def _list_remote_inputs(self, step: str, name: str) -> list[str]:
        """On a cluster node: return the inputs that other jobs of the same submission write."""
        if not (submission := self._get_submission(step, name)).group:
            return []
        execution_settings = self._workflow.execution_settings
        execution_settings.keep_going = True  # which Snakemake does not pass on to the node
        if execution_settings.attempt > 1:  # a retry keeps the jobs that succeeded
            self._workflow.dag.forcefiles = _AlwaysEmptySet()
        names = {job.wildcards_dict["name"] for job in self._workflow.dag_settings.target_jobs}
        return [file for file in submission.inputs if Path(file).stem in names]

    def _acquire_workflow_lock(self) -> None:
        """Serialise the workflows of a directory, since one could delete another's new outputs."""
        self._lock = create_lock(WORKFLOW_LOCK.absolute(), is_singleton=True, thread_local=False)
        if not self._lock.is_locked and is_lock_held(WORKFLOW_LOCK):
            log_info("Another workflow is running in this directory. Waiting for it to end.")
        self._lock.acquire()
        dvc_backup.sync_backup_links(self.settings.directory)
        atexit.register(dvc_backup.sync_backup_links, self.settings.directory)

    def _get_submission(self, step: str, name: str) -> JobSubmission:
        # A cluster node reads this file: planning there would be slow and could see newer settings.
        file = _SUBMISSION_DIRECTORY / f"{step}-{name}.json"
        if self.is_remote_job:
            return (
                JobSubmission(*json.loads(file.read_bytes())) if file.exists() else JobSubmission()
            )
        if file.name not in self._submissions:
            submission, job = JobSubmission(), self._find_job(step, name)
            if job and not self.is_finished(job):
                settings_file = get_settings_file(job.settings.values, self.plan.fetch)
                submission = build_submission(job, settings_file, on_cluster=not self._is_local)
                if self._is_local:
                    thread_count = min(submission.threads, self._cpu_count)
                    submission = submission._replace(threads=thread_count)
                else:
                    if SHORT_GROUP in self._workflow.group_settings.group_components:
                        submission = assign_group(job, submission)
                    write_text(file, json.dumps(submission))
            self._submissions[file.name] = submission
        return self._submissions[file.name]

    def _report_progress(self) -> None:
        labels_outputs = self._long_job_outputs["labels"]
        train_outputs = self._long_job_outputs["train"]
        progress = WorkflowProgress(labels_outputs, train_outputs)
        pending = labels_outputs | train_outputs
        stale = set(filter(os.path.exists, pending))  # a forced job keeps its file until it starts
        while pending:
            time.sleep(1 if self._is_local else 20)
            started = {
                output
                for output in pending
                if get_lock_file(Path(output), SCRATCH_DIRECTORY).exists()
            }
            existing = {output for output in pending if Path(output).exists()}
            stale &= existing
            progress.update(started, finished := existing - stale)
            if finished:
                pending -= finished
                dvc_backup.sync_backup_links(self.settings.directory)

    def _collect_all_jobs(self) -> list[Job]:
        with exit_on_user_error():
            return collect_dependencies(
                self.plan.get_required_jobs([*self.plan.tables, *self.plan.figures])
            )

    def _find_job(self, step: str, name: str) -> Job | None:
        """Return the job that writes a file, or None for an existing file from other settings."""
        output, plan = OUTPUT_PATTERNS[step].format(name=name), self.plan
        if output in plan.jobs:
            return plan.jobs[output]
        with exit_on_user_error():
            for table_name in [*plan.tables, *table_specs.load_table_specs()]:
                # Search without fetching first, since an unrelated table could download for hours.
                runs = (run for row in plan.get_known_rows(table_name) for run in row.runs)
                if table_name in plan.tables or any(
                    job.output == output
                    for job in collect_dependencies([run.evaluate_job for run in runs])
                ):
                    plan.get_rows(table_name)
                if output in plan.jobs:
                    return plan.jobs[output]
            if Path(output).exists() and not self._is_forced(step, output):
                return None
            raise RedomainError(
                f"No job writes {output} under the current settings. "
                "Run `snakemake --dry-run` to list the valid outputs."
            )

    def _will_rerun(self, job: Job) -> bool:
        return self._is_forced(job.step, job.output) or any(map(self._will_rerun, job.dependencies))

    def _is_forced(self, step: str, output: str) -> bool:
        dag_settings = self._workflow.dag_settings
        forced_targets = dag_settings.targets if dag_settings.forcetargets else ()
        forced_names = {*dag_settings.forcerun, *forced_targets}
        return bool(dag_settings.forceall or {step, output} & forced_names)
