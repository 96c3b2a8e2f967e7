"""Renders the output of a dry run: each row's training jobs, and how many are pending."""

from redomain.planning.jobs import Job
from redomain.planning.plan import Plan, Row, collect_dependencies, list_input_jobs
from redomain.planning.table_specs import load_table_specs
from redomain.reporting.notes import get_protocol_fields
from redomain.reporting.text_table import TextTable


def render_dry_run(plan: Plan) -> str:
    """Return a text table of the training jobs of `plan`. Rows that share jobs are merged."""
    # For each group of training jobs: its first row, and the tables and figures that use it.
    groups: dict[frozenset[Job], tuple[Row, list[str]]] = {}
    input_jobs = []
    for table_name in (*plan.tables, *plan.figures):
        for row in plan.get_rows(table_name):
            row_jobs = list_input_jobs(load_table_specs()[table_name], [row])
            input_jobs += row_jobs
            if train_jobs := {job for job in collect_dependencies(row_jobs) if job.is_training}:
                key = next((jobs for jobs in groups if train_jobs <= jobs), frozenset(train_jobs))
                table_names = groups.setdefault(key, (row, []))[1]
                for subset in [jobs for jobs in groups if jobs < key]:
                    table_names += groups.pop(subset)[1]
                table_names.append(table_name)

    pending_jobs = set(collect_dependencies(input_jobs, only_pending=True))
    header = ["dataset", "protocol", "method", "labeller", "settings", "for", "runs", "remain"]
    body = [
        [
            *(row.data.name, row.settings.protocol or "", row.method, row.labeller),
            *(get_protocol_fields(row)["settings"] or "", ", ".join(dict.fromkeys(table_names))),
            *(str(len(jobs)), str(len(pending_jobs.intersection(jobs)))),
        ]
        for jobs, (row, table_names) in groups.items()
    ]
    expensive_jobs = [job for job in collect_dependencies(input_jobs) if job.is_long_running]
    notes = [dataset.note for dataset in plan.datasets.values() if dataset.note] + [
        f"{stage}: {sum(job in pending_jobs for job in jobs):,} of {len(jobs):,} {noun} remain."
        for stage, noun, jobs in [
            ("Stage 1", "labellings", [job for job in expensive_jobs if job.step == "labels"]),
            ("Stage 2", "trainings", [job for job in expensive_jobs if job.is_training]),
        ]
    ]
    notes += filter(None, [plan.describe_absent_inputs()])
    return TextTable(
        f"Dry run of preset {plan.settings.preset}", [header, *body], 6, notes
    ).to_text()
