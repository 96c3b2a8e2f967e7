"""The fork server's main module. Each fork continues here, as `python -m redomain` would."""

from typer.main import get_command

from redomain.cli import FastExit, app, main
from redomain.orchestration.fork_server import fork_jobs

if __name__ == "__main__":
    fast_exit = FastExit()  # before the preloaded libraries register their exit handlers
    get_command(app).make_context("redomain", ["--source=", "train"])  # typer's deferred imports
    fork_jobs()
    main(fast_exit)
