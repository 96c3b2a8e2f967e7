"""Writes a run's history for TensorBoard and `dvc plots`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from tensorboardX import SummaryWriter

from redomain.utils.filesystem import write_atomically

# TensorBoard reads every file whose name contains "tfevents".
_EVENTS_FILE_NAME = "events.out.tfevents.0"
_CSV_FILE_NAME = "history.csv"


def write_training_logs(history: Sequence[Mapping[str, float]], output_directory: Path) -> None:
    """Write a TensorBoard event file and `history.csv`, replacing those of an earlier call.

    Args:
        history: The record of `Trainer.fit`: per validation, `step`, the loss terms' means since
            the previous validation, and the metrics named `val_*`.
    """
    with TemporaryDirectory() as directory:  # the writer names its file by time and host
        with SummaryWriter(directory) as writer:
            for entry in history:
                for name, value in entry.items():
                    if name != "step":
                        writer.add_scalar(_build_tag(name), value, int(entry["step"]))
        (events_file,) = Path(directory).iterdir()
        events = events_file.read_bytes()
    # A term is absent, so 0, before its phase. `csv_writer` would round a small term to 0.
    table = pd.DataFrame(history).fillna(0).to_csv(index=False, lineterminator="\n").encode()
    for file_name, content in {_EVENTS_FILE_NAME: events, _CSV_FILE_NAME: table}.items():
        with write_atomically(output_directory / file_name) as temporary_path:
            temporary_path.write_bytes(content)


def _build_tag(name: str) -> str:
    return f"validation/{name.removeprefix('val_')}" if name.startswith("val_") else f"loss/{name}"
