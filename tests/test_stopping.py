"""However `redomain run`, `snakemake` or `dvc repro` ends, nothing of it keeps running."""

import os
import re
import signal
from contextlib import suppress

import pytest

from helpers import NON_TERMINATING, RUN, create_clone, wait_for_checkpoint, wait_until_stopped

# A shell script starts its background jobs with SIGINT ignored, and may have started pytest so.
IN_THE_BACKGROUND = ("env", "--ignore-signal=INT", *RUN)
IN_THE_FOREGROUND = ("env", "--default-signal=INT", *RUN)


@pytest.mark.parametrize(
    ("command", "send", "number"),
    [
        (IN_THE_FOREGROUND, os.killpg, signal.SIGINT),
        pytest.param(IN_THE_BACKGROUND, os.kill, signal.SIGTERM, marks=pytest.mark.slow),
        (RUN, os.kill, signal.SIGKILL),
        (("snakemake", "--cores=2"), os.kill, signal.SIGTERM),
        pytest.param(("snakemake", "--cores=2"), os.kill, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(("dvc", "repro"), os.kill, signal.SIGTERM, marks=pytest.mark.slow),
    ],
    ids=["ctrl-c", "kill", "kill -9", "kill snakemake", "kill -9 snakemake", "kill dvc"],
)
def test_stopping_the_command_stops_its_jobs_and_keeps_their_checkpoints(
    tmp_path, command, send, number
):
    clone = create_clone(tmp_path / "clone", methods=["erm"], **NON_TERMINATING)
    process = clone.start(*command)
    try:
        checkpoint = wait_for_checkpoint(clone, process)
        send(process.pid, number)
        output = process.communicate(timeout=60)[0]  # Snakemake too holds this pipe open
        status = wait_until_stopped(clone)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode != 0
    assert "Traceback" not in output
    assert re.search(r"train +0 +0 +1 +0 +0", status)
    assert checkpoint.exists()
