"""Stops Snakemake and its jobs with the command that started them, however that ends."""

import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_STOP_SIGNAL = signal.SIGUSR1  # a background job ignores SIGINT, and Snakemake waits on SIGTERM
SUPERVISOR_VARIABLE = "REDOMAIN_SUPERVISOR_PID"
_POLL_SECONDS = 0.5


def run_snakemake(arguments: Sequence[str], directory: Path) -> bool:
    """Run Snakemake in `directory` without its standard output, and return whether it succeeded."""
    command = [sys.executable, "-m", __name__, *arguments]
    workflow = subprocess.Popen(
        command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    )
    try:
        return workflow.wait() == 0
    finally:
        workflow.communicate()  # closes the pipe, as the kernel does if this process is killed


def exit_with_dvc() -> None:
    """In Snakemake: if it runs as a DVC stage, send it SIGTERM when that DVC process ends."""
    if "DVC_STAGE" not in os.environ:
        return
    shells: list[psutil.Process] = []

    def stop_stage() -> None:
        for shell in shells:  # or it would go on to the command after `||`
            with suppress(psutil.NoSuchProcess):
                shell.kill()
        os.kill(os.getpid(), signal.SIGTERM)

    with suppress(psutil.Error):  # as under srun, whose parent is another user's process
        for process in psutil.Process().parents():
            # If DVC ended while this stage was starting, init has adopted the stage.
            is_init = process.pid == 1 or process.name() == "systemd"
            if is_init and not re.match("dvc|python", process.name()):
                stop_stage()
                break
            if "DVC_STAGE" not in process.environ():
                _call_upon_exit(process, stop_stage)
                break
            shells.append(process)


def stop_jobs_on_termination() -> None:
    """In Snakemake: on SIGTERM, stop the jobs as on Ctrl-C, instead of waiting for them."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _stop_workflow)


def supervise_jobs() -> None:
    """In Snakemake: make its local jobs end with it, even after SIGKILL."""
    os.environ[SUPERVISOR_VARIABLE] = str(os.getpid())


def exit_with_supervisor() -> None:
    """In a job: end when the Snakemake that called `supervise_jobs` does."""

    def terminate_job() -> None:
        _terminate_children()
        os.kill(os.getpid(), signal.SIGTERM)

    try:
        _call_upon_exit(psutil.Process(int(os.environ[SUPERVISOR_VARIABLE])), terminate_job)
    except psutil.NoSuchProcess:
        terminate_job()


def _call_upon_exit(process: psutil.Process, callback: Callable[[], None]) -> None:
    def wait_and_call() -> None:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_SECONDS)
        callback()

    threading.Thread(target=wait_and_call, daemon=True).start()


def _terminate_children() -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.terminate()


def _wait_for_caller_exit() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), _STOP_SIGNAL)


def _stop_workflow(*_: object) -> None:
    # A second signal would cut Snakemake's cancelling short.
    for signal_number in (signal.SIGINT, signal.SIGTERM, _STOP_SIGNAL):
        signal.signal(signal_number, signal.SIG_IGN)
    _terminate_children()
    raise KeyboardInterrupt  # on which Snakemake cancels a cluster's jobs, but not local ones


if __name__ == "__main__":
    signal.signal(_STOP_SIGNAL, _stop_workflow)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _stop_workflow)
    threading.Thread(target=_wait_for_caller_exit, daemon=True).start()
    runpy.run_module("snakemake", run_name="__main__", alter_sys=True)
