from types import SimpleNamespace

from redomain.utils import progress


def test_eta_uses_rate_since_resume_and_is_never_zero(monkeypatch, capsys):
    clock = iter([0, 10, 15, 46, 400])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    tracker = progress.Progress("erm", 100, "steps")
    for completed_count in (40, 41, 50, 100):
        tracker.update(completed_count)
    assert capsys.readouterr().err == "erm: 50/100 steps, 3 min left\n"


def test_workflow_logs_job_count_per_type(capsys):
    progress.log_job_counts([], ["erm"])
    progress.log_job_counts(["style"], range(1200))
    assert capsys.readouterr().err.splitlines() == [
        "Workflow: 1 training to do",
        "Workflow: 1 labelling and 1,200 trainings to do",
    ]


def simulate_workflow(monkeypatch, capsys, **spans):
    """Return the log lines for `spans`: job -> (start, end) minutes. Labellings start with l."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    labellings = {job for job in spans if job.startswith("l")}
    tracker = progress.WorkflowProgress(labellings, spans.keys() - labellings)
    for minute in range(1 + max(end for _, end in spans.values())):
        clock.now = 60 * minute
        tracker.update(
            {job for job, (start, end) in spans.items() if start <= minute < end},
            {job for job, (_, end) in spans.items() if minute == end},
        )
    return capsys.readouterr().err.splitlines()


def test_workflow_eta_uses_jobs_of_same_type(monkeypatch, capsys):
    labellings = {f"l{n}": (n // 2 * 4, n // 2 * 4 + 4) for n in range(4)}
    trainings = {f"t{n}": (n // 2 * 30 + 8, n // 2 * 30 + 38) for n in range(6)}
    assert simulate_workflow(monkeypatch, capsys, **labellings, **trainings) == [
        "Workflow: 2/4 labellings, 4 min left",
        "Workflow: 2/6 trainings, 60 min left",
        "Workflow: 4/6 trainings, 30 min left",
    ]


def test_running_jobs_reduce_workflow_eta(monkeypatch, capsys):
    # Three consecutive groups of ten parallel 20-minute jobs. Job t0 ends one minute early.
    spans = {f"t{n}": (n // 10 * 20, n // 10 * 20 + 20) for n in range(30)} | {"t0": (0, 19)}
    first_line, *_ = simulate_workflow(monkeypatch, capsys, **spans)
    assert first_line == "Workflow: 1/30 trainings, 44 min left"  # actual: 41; serial estimate: 551


def test_overdue_job_has_positive_eta(monkeypatch, capsys):
    lines = simulate_workflow(monkeypatch, capsys, quick=(0, 38), slow=(0, 90))
    assert lines == ["Workflow: 1/2 trainings, 2 min left"]


def test_job_never_observed_running_is_counted(monkeypatch, capsys):
    lines = simulate_workflow(monkeypatch, capsys, unseen=(5, 5), slow=(0, 9))
    assert lines == ["Workflow: 1/2 trainings, 5 min left"]


def test_rate_limited_update_is_logged_later(monkeypatch, capsys):
    clock = iter([0, 0, 600, 601, 620, 700])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    tracker = progress.Progress("Workflow", 4, "trainings")
    for completed_count in (0, 1, 2, 2, 2):
        tracker.update(completed_count)
    assert capsys.readouterr().err.splitlines() == [
        "Workflow: 1/4 trainings, 30 min left",
        "Workflow: 2/4 trainings, 10 min left",
    ]


def test_track_batches_counts_completed_images(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    batches, yielded_batches = [[0, 1, 2], [3, 4], [5]], []
    for batch in progress.track_batches("Fitting the head", batches):
        yielded_batches.append(batch)
        clock.now += 10 * len(batch)
    assert yielded_batches == batches
    assert capsys.readouterr().err.splitlines() == [
        "Fitting the head: 3/6 images, 30 s left",
        "Fitting the head: 5/6 images, 10 s left",
    ]
