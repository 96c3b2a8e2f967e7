import re
import shlex
import subprocess
import sys

import pandas as pd
import pytest

from helpers import TINY_SETTINGS, make_images
from redomain import RedomainError
from redomain.cli import app

SET_OPTIONS = [f"--set={key}={value}" for key, value in TINY_SETTINGS.items()]


def run_cli(directory, *arguments):
    command = [sys.executable, "-m", "redomain", *map(str, arguments)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run nowhere", "no directory or manifest 'nowhere'. Give a directory"),
        ("run --preset lap", "Choose from: accurate, demo, laptop, paper"),
        ("run --methods erm,corral", "Did you mean 'coral'? Choose from: arm, cad,"),
        ("run pacs --targets skech", "Choose from: art_painting, cartoon, photo, sketch"),
        ("run {images} --preset demo --targets pink", "Choose from: blue, green, red"),
        ("split {images}/red --target bar --out x", "needs two or more"),
        ("predict gone {images}", "gone does not exist"),
        ("run --figures figure9", "Choose from: figure1, figure3"),
        ("run --set train.step=1", "Did you mean 'train.steps'?"),
        ("run --set train.steps", "--set train.steps=100"),
        ("run --set train.backbone=resnet81", "Did you mean 'resnet18'?"),
        ("run --set train.weights=gone", "no weights file"),
        ("run --set tables=table9", "Choose from: table1, table2"),
        ("run --seeds one", "must be a whole number"),
        ("run --config gone.yaml", "no settings file gone.yaml"),
        ("download pasc", "Did you mean 'pacs'?"),
        ("labels {images} --out x --labeller styl", "Did you mean 'style'? Choose from: eiil,"),
        ("run --methods coral+gone.csv", "no labels file"),
        ("labels {images} --out x --exclude pink", "Choose from: blue, green, red"),
        ("split {images} --out x --target pink", "Choose from: blue, green, red"),
        ("train {images} --out x --split gone", "gone does not exist"),
        ("table", "No workflow has run in ."),
    ],
)
def test_invalid_input_raises_one_line_error_before_training(
    images, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RedomainError, match=re.escape(message)) as error:
        app(shlex.split(command.format(images=shlex.quote(str(images)))), standalone_mode=False)
    assert "\n" not in str(error.value)
    assert not (tmp_path / "results").exists()


def test_invalid_input_prints_one_line(tmp_path):
    result = run_cli(tmp_path, "run", "nowhere")
    assert result.returncode == 1
    assert re.fullmatch("Error: .*nowhere.*\n", result.stderr)


def test_fast_exit_preserves_exit_code_output_and_atexit_handlers(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    assert run_cli(tmp_path, "train", "--no-such-option").returncode == 2
    code = "import atexit, redomain.cli as cli; run = cli.app\n"
    code += "cli.app = lambda **given: atexit.register(print, 'last words') and run(**given)\n"
    stdout = subprocess.check_output([sys.executable, "-c", f"{code}cli.main()", "--help"])
    assert stdout.endswith(b"last words\n")


def test_step_commands_run_in_sequence(images, tmp_path):
    for command in [
        ["prepare", images, "--out", "ready", *SET_OPTIONS],
        ["split", "ready", "--target", "red", "--out", "split.parquet"],
        ["labels", "ready", "--split", "split.parquet", "--out", "labels.parquet", *SET_OPTIONS],
        [
            *shlex.split("train ready --split split.parquet --labels labels.parquet --out model"),
            *SET_OPTIONS,
        ],
        shlex.split("evaluate model ready --split split.parquet --out scores.json"),
    ]:
        result = run_cli(tmp_path, *command)
        assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("red: ")


def test_run_handles_special_characters_and_workdir(tmp_path):
    data, target = make_images(tmp_path / "my {data} $HOME"), "-l'été {x} $(y)"
    (data / "red").rename(data / target)
    paths = [file.relative_to(data) for file in data.rglob("*.png")]
    paths = [path for path in paths if path.parts[0] != target]
    user_labels = pd.DataFrame(
        {"path": paths, "domain": [f"lot {int(path.stem) % 2}" for path in paths]}
    )
    user_labels.to_csv(tmp_path / "My lots.csv", index=False)
    arguments = [
        "--workdir",
        "out dir",
        "--methods=coral+My lots.csv",
        f"--targets={target}",
        "--seeds=3",
    ]
    result = run_cli(tmp_path, "run", data.name, *arguments, *SET_OPTIONS)
    assert result.returncode == 0, result.stderr
    run = pd.read_csv(tmp_path / "out dir/results/runs.csv").iloc[0]
    assert run[["dataset", "method", "labeller", "seed", "steps"]].tolist() == [
        data.name,
        "coral",
        "My lots.csv",
        3,
        12,
    ]
    assert (tmp_path / "out dir" / run["model"]).is_file()
    assert target in result.stdout
    assert run_cli(tmp_path, "table", "--workdir", "out dir").stdout == result.stdout
