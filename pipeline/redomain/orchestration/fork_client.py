"""Runs a job in the workflow's fork server: `fork_client.py MODULES python -m redomain ...`.

MODULES is a comma-separated list of modules for the server to preload. Without a server, the
command replaces this process. This file runs as a script, and imports only what starts quickly.
"""

import marshal
import os
import signal
import socket
import struct
import sys
from contextlib import suppress

ADDRESS_VARIABLE = "REDOMAIN_FORK_SERVER"  # the name of an abstract Unix socket
STANDARD_DESCRIPTORS = (0, 1, 2)


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the peer has this user ID. An abstract socket has no file permissions."""
    credentials = struct.Struct("iII")
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return credentials.unpack(peer)[1] == os.geteuid()


def run_job(modules: list[str], command: list[str]) -> int | None:
    """Return the job's exit code, negative for a signal, or None if no server started it."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        try:
            connection.connect(f"\0{os.environ[ADDRESS_VARIABLE]}")
            if not is_same_user(connection):
                return None
            socket.send_fds(connection, [b"\0"], STANDARD_DESCRIPTORS)
            directory = os.getcwd()  # noqa: PTH109 (pathlib is slow to import)
            connection.sendall(marshal.dumps((modules, command, directory, dict(os.environ))))
            pid = int(replies.readline())
        except KeyError, OSError, ValueError:
            return None
        if exit_code := replies.readline():
            return int(exit_code)
    with suppress(ProcessLookupError):  # the server was killed, so nothing else stops the job
        os.kill(pid, signal.SIGTERM)
    return -signal.SIGTERM


if __name__ == "__main__":
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback
    if (job_exit_code := run_job(sys.argv[1].split(","), sys.argv[2:])) is None:
        os.execv(sys.argv[2], sys.argv[2:])
    sys.exit(job_exit_code if job_exit_code >= 0 else 128 - job_exit_code)  # as a shell does
