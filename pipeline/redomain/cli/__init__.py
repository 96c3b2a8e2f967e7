"""The command-line interface: parses arguments, calls a public function and prints its result."""

import atexit
import gc
import os
import sys
from contextlib import suppress

from redomain.cli import model_commands, search_commands, step_commands, workflow_commands  # noqa: F401 (each registers its commands)
from redomain.cli.application import app
from redomain.errors import RedomainError
from redomain.utils.progress import close_progress_bars, log_error


class FastExit:
    """Skips interpreter finalisation, which takes over a second once torch is imported.

    Only the exit handlers that are registered after its construction run.
    """

    def __init__(self) -> None:
        self.exit_code = 1
        atexit.register(self._exit_process)

    def _exit_process(self) -> None:
        with suppress(BrokenPipeError):  # as after `| head`
            sys.stdout.flush()
        os._exit(self.exit_code)


def main(fast_exit: FastExit | None = None) -> None:
    """Run the command in `sys.argv`. A RedomainError or OSError exits with code 1."""
    fast_exit = fast_exit or FastExit()
    gc.set_threshold(100_000)  # frequent garbage collection slows the import of torch
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="redomain")
    except (RedomainError, OSError) as error:
        log_error(error)
        sys.exit(fast_exit.exit_code)
    except SystemExit as error:  # typer ends every command with it
        code = error.code
        fast_exit.exit_code = code if isinstance(code, int) else int(code is not None)
        raise
    finally:
        close_progress_bars()
