"""Imports torch once per workflow, and forks a process for each job that Snakemake starts.

The server schedules nothing and computes nothing. It never imports the user's code, starts an
OpenMP thread or initialises CUDA, so each fork starts from the state of a new process.
"""

import atexit
import gc
import marshal
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from redomain import custom
from redomain.locations import PACKAGE
from redomain.orchestration import fork_client

_SERVER_ENVIRONMENT = {
    # Thread pools do not survive a fork, so each job creates its own.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # pyarrow's
    # Otherwise an import that calls torch.cuda.is_available makes CUDA unusable in every fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


class _Request(NamedTuple):
    modules: list[str]
    command: list[str]  # python -m redomain ...
    directory: str
    environment: dict[str, str]
    descriptors: list[int]  # the client's standard input, output and error


def format_launcher(modules: Iterable[str]) -> str:
    """Return the shell prefix that runs a redomain command in the server, preloading `modules`."""
    return shlex.join([sys.executable, "-IS", fork_client.__file__, ",".join(modules)])


@cache
def start_on_demand() -> None:
    """In Snakemake: listen for jobs, and start the server when the first one connects."""
    if sys.platform != "linux":  # macOS's system libraries are unsafe after a fork
        return
    name = os.environ[fork_client.ADDRESS_VARIABLE] = f"redomain-{uuid.uuid4().hex}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{name}")
    listener.listen(socket.SOMAXCONN)

    def start_server() -> None:
        with listener:  # if the server dies, clients are refused and run their own commands
            select.select([listener], [], [])
            server = subprocess.Popen(
                [sys.executable, "-m", "redomain.cli.forked_job", str(listener.fileno())],
                stdin=subprocess.PIPE,  # closed when Snakemake exits, even after SIGKILL
                pass_fds=[listener.fileno()],
                env=os.environ | _SERVER_ENVIRONMENT,
            )
        atexit.register(server.communicate)

    threading.Thread(target=start_server, daemon=True).start()


class _Server:
    """Forks a job for each connection, and replies with its PID and later its exit code."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._connections: dict[int, socket.socket] = {}  # by the PID of the job
        self._source_mtimes = _get_mtimes(PACKAGE.rglob("*.py"))
        self._preloaded_modules: set[str] = set()
        self._signal_reader, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> _Request:
        """Return a request in each forked process. The server itself exits with Snakemake."""
        while True:
            poller = select.poll()
            for stream in (sys.stdin, self._listener, self._signal_reader):
                poller.register(stream, select.POLLIN)
            for connection in self._connections.values():
                poller.register(connection, select.POLLIN)
            ready = dict(poller.poll())
            for pid, connection in list(self._connections.items()):
                if connection.fileno() in ready or sys.stdin.fileno() in ready:
                    self._connections.pop(pid).close()  # its client or Snakemake has ended
                    os.kill(pid, signal.SIGTERM)
            if sys.stdin.fileno() in ready:
                os._exit(0)
            if self._signal_reader.fileno() in ready:
                self._signal_reader.recv(4096)
                self._report_exit_codes()
            if self._listener.fileno() in ready and (request := self._fork_job()):
                return request

    def is_source_unchanged(self) -> bool:
        """Return whether the package's files are those that the server may have imported."""
        return _get_mtimes(self._source_mtimes) == self._source_mtimes

    def _fork_job(self) -> _Request | None:
        connection, _ = self._listener.accept()
        if not (request := _receive_request(connection)):
            connection.close()
            return None
        self._preload_modules(request.modules)
        if pid := os.fork():
            for descriptor in request.descriptors:
                os.close(descriptor)
            self._connections[pid] = connection
            _send_integer(connection, pid)
            return None
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        server_sockets = (self._listener, self._signal_reader, self._signal_writer)
        for inherited in (connection, *server_sockets, *self._connections.values()):
            inherited.close()
        return request

    def _preload_modules(self, modules: list[str]) -> None:
        """Import `modules`, and fill the caches that every job would otherwise fill itself."""
        for name in ("redomain.orchestration.supervisor", *modules):
            if name in self._preloaded_modules or name.startswith(f"{custom.__name__}."):
                continue
            self._preloaded_modules.add(name)
            with suppress(Exception):  # the job repeats the call, and logs the error
                from redomain.artifacts.source_tracing import compute_source_digest
                from redomain.config.settings import resolve_settings

                import_module(name)
                resolve_settings()
                if name.startswith("redomain."):
                    compute_source_digest(name)
        gc.freeze()  # a collection in a job would copy every page that holds an object

    def _report_exit_codes(self) -> None:
        with suppress(ChildProcessError):
            while (result := os.waitpid(-1, os.WNOHANG))[0]:
                if connection := self._connections.pop(result[0], None):
                    _send_integer(connection, os.waitstatus_to_exitcode(result[1]))
                    connection.close()


def _receive_request(connection: socket.socket) -> _Request | None:
    """Return None if the client is another user's, or was killed."""
    if not fork_client.is_same_user(connection):
        return None
    with suppress(EOFError, OSError), connection.makefile("rb") as stream:
        descriptors = socket.recv_fds(connection, 1, len(fork_client.STANDARD_DESCRIPTORS))[1]
        modules, command, directory, environment = marshal.load(stream)
        return _Request(modules, command, directory, environment, descriptors)
    return None


def _send_integer(connection: socket.socket, value: int) -> None:
    with suppress(OSError):  # the client was killed
        connection.sendall(b"%d\n" % value)


def _get_mtimes(files: Iterable[Path]) -> dict[Path, int]:
    mtimes = {}
    for file in files:
        with suppress(FileNotFoundError):
            mtimes[file] = file.stat().st_mtime_ns
    return mtimes


def _adopt_client_state(request: _Request) -> None:
    for target, descriptor in enumerate(request.descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.chdir(request.directory)
    os.environ.clear()
    os.environ.update(request.environment)
    sys.argv[1:] = request.command[3:]


def _set_thread_count(thread_count: int) -> None:
    """Resize the pools of the preloaded libraries, which read OMP_NUM_THREADS only on import."""
    if thread_count > 1:
        from threadpoolctl import threadpool_limits

        threadpool_limits(thread_count)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(thread_count)


def fork_jobs() -> None:
    """Run the server. Return only in a fork, whose `sys.argv` is then the job's command."""
    interrupt_handler = signal.getsignal(signal.SIGINT)
    if interrupt_handler != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback
    gc.disable()  # collections slow the imports
    server = _Server(socket.socket(fileno=int(sys.argv[1])))
    request = server.serve()

    _adopt_client_state(request)
    # Only a new process can use CUDA if an import initialised it, or can see edited source.
    is_cuda_unusable = "torch" in sys.modules and sys.modules["torch"].cuda._is_in_bad_fork()
    if is_cuda_unusable or not server.is_source_unchanged():
        os.execv(request.command[0], request.command)
    gc.enable()
    custom.refresh()
    _set_thread_count(int(os.environ.get("OMP_NUM_THREADS") or 1))
    signal.signal(signal.SIGINT, interrupt_handler)
