"""python -m benchmarks.method_steps PACS_DIRECTORY METHOD...

Trains methods briefly on PACS, and prints their accuracy and their step time against ERM's.
"""

import tempfile
from pathlib import Path

import typer

import redomain
from benchmarks.overheads import measure_methods

SETTINGS = {
    "preset": "laptop",
    "train.image_size": 64,
    "train.batch_size": 24,
    "train.steps": 40,
    "train.lr": 1e-4,
    "train.validate_every": 0.25,
    "compute.device": "cpu",
}


def main(images: Path, methods: list[str]) -> None:
    """Print the accuracy on photo of `erm` and of each of `methods`, and then their step times."""
    with tempfile.TemporaryDirectory() as directory:
        data = redomain.prepare(images, Path(directory, "prepared"), SETTINGS)
        split = redomain.split(data, Path(directory, "split"), "photo", settings=SETTINGS)
        for method in ("erm", *methods):
            model = redomain.train(data, Path(directory, method), split, None, method, SETTINGS)
            accuracy = redomain.evaluate(model, data, split=split)["target_accuracy"]
            print(f"  {method:<14} {accuracy:.1f}% on photo", flush=True)
        measure_methods(data, 1, methods, SETTINGS)


if __name__ == "__main__":
    typer.run(main)
