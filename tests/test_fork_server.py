"""Jobs that the fork server runs behave as new processes do."""

import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

import redomain
from helpers import TINY_SETTINGS, Clone, have_equal_weights
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.orchestration import fork_client, fork_server
from redomain.orchestration.job_submissions import format_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the server runs only on Linux")
SUPERVISOR = f"""
import os, sys
from redomain.orchestration import fork_server
fork_server.start_on_demand()
print(os.environ["{fork_client.ADDRESS_VARIABLE}"], flush=True)
sys.stdin.read()
"""
# A labeller that reports the state of its process, and then acts as $ACTION says.
PROBE_LABELLER = """
import os, sys, time, torch

def divide(task):
    print(os.getpid(), os.getppid(), torch.get_num_threads(), hasattr(torch, "leak"), flush=True)
    torch.leak = True
    time.sleep(100) if os.environ["ACTION"] == "wait" else sys.exit(7)
"""


class Server:
    """A supervisor process in place of Snakemake, and a launcher for its jobs."""

    def __init__(self, directory):
        self.clone = Clone(directory)
        (directory / "custom").mkdir()
        (directory / "custom/probe.py").write_text(PROBE_LABELLER)
        self.supervisor = subprocess.Popen(
            [sys.executable, "-c", SUPERVISOR],
            cwd=directory,
            env=self.clone.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        address = self.supervisor.stdout.readline().strip()
        self.clone.environment[fork_client.ADDRESS_VARIABLE] = address

    def start_job(self, modules, *arguments, **variables):
        command = f"{fork_server.format_launcher(modules)} {format_command(*map(str, arguments))}"
        assignments = (f"{name}={value}" for name, value in variables.items())
        return self.clone.start("env", *assignments, *shlex.split(command))

    def start_probe(self, prepared, **variables):
        """Return the client, and the job's PID, parent PID, thread count and leak flag."""
        modules = ["redomain.steps.labels", "torch", "redomain.custom.probe"]
        arguments = ("--quiet", "labels", prepared, "--labeller=probe", "--out=labels.parquet")
        client = self.start_job(modules, *arguments, **variables)
        return client, client.stdout.readline().split()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server") / "clone")
    yield server
    server.supervisor.communicate(timeout=60)


def test_jobs_share_a_server_but_no_state(server, prepared):
    reports = []
    for thread_count in (3, 1):
        client, report = server.start_probe(prepared, ACTION="exit", OMP_NUM_THREADS=thread_count)
        assert (client.communicate()[0], client.returncode) == ("", 7)
        reports.append(report)
    (server_process,) = psutil.Process(server.supervisor.pid).children()
    assert [report[1:] for report in reports] == [
        [str(server_process.pid), "3", "False"],
        [str(server_process.pid), "1", "False"],
    ]
    assert server_process.num_threads() == 1  # a fork would lose any other thread


def test_killing_a_job_or_its_client_ends_the_other(server, prepared):
    client, (pid, *_) = server.start_probe(prepared, ACTION="wait")
    os.kill(int(pid), signal.SIGKILL)
    assert client.wait(timeout=60) == 128 + signal.SIGKILL

    client, _ = server.start_probe(prepared, ACTION="wait")
    client.kill()
    assert client.communicate(timeout=60)[0] == ""  # the job holds this pipe until it ends


def test_forked_training_equals_direct_training(server, prepared, split, tmp_path):
    options = [f"--set={key}={value}" for key, value in TINY_SETTINGS.items()]
    arguments = ("train", prepared, f"--split={split}", f"--out={tmp_path / 'forked'}", *options)
    client = server.start_job(["redomain.steps.train"], *arguments)
    output = client.communicate()[0]
    assert client.returncode == 0, output
    direct_model = redomain.train(prepared, tmp_path / "direct", split, settings=TINY_SETTINGS)
    assert have_equal_weights(tmp_path / "forked", direct_model)


def test_edit_after_preloading_is_detected(tmp_path):
    server, module = Server(tmp_path / "clone"), "redomain.utils.csv_writer"
    arguments = (f"--source={module}={compute_source_digest(module)}", "status")
    assert "Jobs for table1" in server.start_job([module], *arguments).communicate()[0]
    server.clone.edit("pipeline/redomain/utils/csv_writer.py")
    assert "source changed" in server.start_job([module], *arguments).communicate()[0]

    (server_process,) = psutil.Process(server.supervisor.pid).children()
    server_process.kill()
    assert server.start_job([], "--version").communicate()[0] == f"{redomain.__version__}\n"
    server.supervisor.communicate(timeout=60)
