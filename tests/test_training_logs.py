import struct

import pandas as pd
from tensorboardX.proto.event_pb2 import Event

from redomain.engine.training_logs import write_training_logs


def read_scalars(events_file):
    """Parse TFRecord framing: a length and its checksum, then an event and its checksum."""
    content, scalars = events_file.read_bytes(), {}
    while content:
        (length,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        scalars |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    return scalars


def test_logs_hold_every_term_and_replace_earlier_logs(tmp_path):
    history = [
        {"step": 5, "classification": 2.0, "val_accuracy": 50.0},
        {"step": 10, "classification": 1.0, "penalty": 2**-20, "val_accuracy": 75.0},
    ]
    write_training_logs([{"step": 1, "stale": 1.0}], tmp_path / "run")
    write_training_logs(history, tmp_path / "run")
    (events_file,) = tmp_path.glob("run/*tfevents*")
    assert read_scalars(events_file) == {
        ("loss/classification", 5): 2,
        ("loss/classification", 10): 1,
        ("loss/penalty", 10): 2**-20,
        ("validation/accuracy", 5): 50,
        ("validation/accuracy", 10): 75,
    }
    table = pd.read_csv(tmp_path / "run/history.csv")
    assert table.to_dict("records") == [history[0] | {"penalty": 0}, history[1]]
