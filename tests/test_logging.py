import io
import logging
import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import redirect_stderr, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from redomain import RedomainError
from redomain.config.settings import resolve_settings
from redomain.utils import progress
from redomain.utils.filesystem import get_cache_directory

IMPORTS = "import sys; from redomain.utils import progress\n"
LOG_ALL_LEVELS = """
progress.log_debug("d"); progress.log_info("i"); progress.log_warning("w")
progress.log_error(OSError("e"))
"""
START_TASK = """
from types import SimpleNamespace
clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
progress.time = clock
task = progress.Progress("erm", 2000, "steps")
task.update(0)
clock.now = 30
task.update(1000, "loss 0.5")
"""


@pytest.fixture(autouse=True)
def default_log_level(monkeypatch):
    monkeypatch.delenv(progress.LOG_LEVEL_VARIABLE, raising=False)


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def run_in_terminal(code, size=(24, 100)):
    """Return what `code` writes to a pseudo-terminal on stderr."""
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, size)
    output = b""
    with subprocess.Popen([sys.executable, "-c", IMPORTS + code], stderr=terminal) as process:
        os.close(terminal)
        with suppress(OSError):  # Linux raises EIO once the child has exited
            while chunk := os.read(controller, 4096):
                output += chunk
    os.close(controller)
    assert process.returncode == 0, output
    return output.decode()


def render_screen(output):
    """Return the visible non-empty lines, after applying carriage returns."""
    lines = []
    for line in output.split("\n"):
        visible = ""
        for segment in line.split("\r"):
            visible = segment + visible[len(segment) :]
        lines.append(visible.rstrip())
    return list(filter(None, lines))


def test_each_line_is_one_write_to_the_current_stderr():
    writes = []
    with redirect_stderr(SimpleNamespace(write=writes.append, flush=lambda: None)):
        progress.log_info("100% of %s")
        progress.log_debug("hidden")
    assert writes == ["100% of %s\n"]


def test_records_reach_the_named_logger_but_not_the_root(monkeypatch):
    streams = {"redomain": io.StringIO(), "root": io.StringIO()}
    for name, stream in streams.items():
        monkeypatch.setattr(logging.getLogger(name), "handlers", [logging.StreamHandler(stream)])
    progress.log_info("message")
    assert [stream.getvalue() for stream in streams.values()] == ["message\n", ""]


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ("", "i\nw\nError: e\n"),
        ("WARNING", "w\nError: e\n"),
        ("error", "Error: e\n"),
        ("debug", "Debug: d\ni\nw\nDebug: .*Error: e\n"),
        ("loud", "Ignoring REDOMAIN_LOG_LEVEL=loud[^\n]*\ni\nw\nError: e\n"),
    ],
)
def test_environment_variable_sets_the_level(monkeypatch, level, expected):
    monkeypatch.setenv(progress.LOG_LEVEL_VARIABLE, level)
    assert re.fullmatch(expected, run_python("-c", IMPORTS + LOG_ALL_LEVELS).stderr, re.DOTALL)


def test_level_set_before_the_import_is_kept():
    code = "import logging; logging.getLogger('redomain').setLevel('ERROR')\n"
    assert run_python("-c", code + IMPORTS + LOG_ALL_LEVELS).stderr == "Error: e\n"


@pytest.mark.parametrize(("option", "expected"), [("--quiet", "WARNING"), ("--verbose", "DEBUG")])
def test_child_processes_inherit_the_level(option, expected):
    child_code = IMPORTS + "import logging; print(logging.getLevelName(progress.logger.level))"
    code = (
        "import subprocess, sys; from redomain import cli\n"
        f"cli.app.command('job')(lambda: subprocess.run([sys.executable, '-c', {child_code!r}]))\n"
        "cli.main()"
    )
    assert run_python("-c", code, option, "job").stdout == f"{expected}\n"


@pytest.mark.parametrize("options", [[], ["--quiet"], ["--verbose"]])
def test_errors_are_always_printed_with_a_traceback_only_if_verbose(tmp_path, options):
    result = run_python("-m", "redomain", *options, "status", "--config=absent", cwd=tmp_path)
    *preceding_lines, last_line = result.stderr.splitlines()
    assert result.returncode == 1
    assert last_line.startswith("Error: There is no settings file absent")
    if options == ["--verbose"]:
        assert preceding_lines[0].startswith("Debug: redomain ")
        assert "Traceback (most recent call last):" in preceding_lines
    else:
        assert preceding_lines == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-q", "-v", "status"], "mutually exclusive"), (["--quiet"], "Missing command")],
)
def test_invalid_global_options_are_rejected(tmp_path, arguments, message):
    result = run_python("-m", "redomain", *arguments, cwd=tmp_path)
    assert result.returncode != 0
    assert message in result.stderr


def test_progress_without_a_terminal_logs_lines_and_does_not_import_tqdm():
    code = f"import redomain.cli; {IMPORTS}{START_TASK}print('tqdm' in sys.modules)"
    result = run_python("-c", code)
    assert result.stderr == "erm: 1,000/2,000 steps, loss 0.5, 30 s left\n"
    assert result.stdout == "False\n"


def test_bar_is_redrawn_below_log_lines():
    code = "progress.log_info('message'); clock.now = 45; task.update(1500); import os; os._exit(0)"
    output = run_in_terminal(START_TASK + code)
    assert "| 1,000/2,000 steps, loss 0.5, 30 s left" in output
    message, bar = render_screen(output)
    assert message == "message"
    assert re.fullmatch(r"erm:  75%\|.+\| 1,500/2,000 steps, 15 s left", bar)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("task.update(2000)", []),
        ("del task", []),
        ("progress.log_error(OSError('e'))", ["Error: e"]),
    ],
)
def test_bar_is_erased_when_the_task_ends(code, expected):
    output = run_in_terminal(f"{START_TASK}{code}; import os; os._exit(0)")
    assert "50%|" in output
    assert render_screen(output) == expected


def test_quiet_shows_no_bar():
    assert run_in_terminal("progress.set_log_level('warning')" + START_TASK) == ""


def test_terminal_without_a_size_gets_lines():
    output = run_in_terminal(START_TASK, size=(0, 0))
    assert output == "erm: 1,000/2,000 steps, loss 0.5, 30 s left\r\n"


def test_workflow_progress_logs_lines_on_a_terminal():
    code = """
progress.LOG_INTERVAL_SECONDS = 0
progress.WorkflowProgress(set(), {"a", "b"}).update(set(), {"a"})
"""
    assert re.fullmatch(r"Workflow: 1/2 trainings, \d+ s left\r\n", run_in_terminal(code))


def test_cache_directory_follows_xdg_cache_home_at_call_time(tmp_path, monkeypatch):
    for name in ("first", "second"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        assert get_cache_directory() == tmp_path / name / "redomain"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert get_cache_directory().is_relative_to(Path.home())


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("zzz", "'zzz'. See docs"),
        ("sedes", "Did you mean 'seeds'"),
        ("train", "train.lr"),
        ("weight", "stage2."),
        ("train.device", "Did you mean 'compute.device'"),
        ("stage2.corral.weight", "Did you mean 'stage2.coral.weight'"),
    ],
)
def test_unknown_setting_suggests_at_most_five_keys(key, expected):
    with pytest.raises(RedomainError, match=r"docs/settings\.md") as error:
        resolve_settings({key: 1})
    assert expected in str(error.value)
    assert str(error.value).count(",") <= 5
