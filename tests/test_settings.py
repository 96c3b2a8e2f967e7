import subprocess
import sys

import pytest

from helpers import REPOSITORY
from redomain import RedomainError
from redomain.config import yaml_io
from redomain.config.settings import resolve_settings


def load_yaml_settings(tmp_path, text):
    (tmp_path / "params.yaml").write_bytes(text.encode())
    return resolve_settings(yaml_io.read_settings(tmp_path / "params.yaml"))


def test_yaml_pairs_and_python_give_equal_settings(tmp_path):
    expected = resolve_settings({"train": {"lr": 0.00005, "steps": 1000}, "seeds": range(2)})
    assert (
        load_yaml_settings(tmp_path, "\ufefftrain:\r\n  lr: 5e-5\r\n  steps: 1e3\r\nseeds: [0, 1]")
        == expected
    )
    pairs = ["train.lr=5E-5", "train.steps = 1000", "seeds=0, 1,"]
    assert resolve_settings(yaml_io.parse_pairs(pairs)) == expected


def test_target_names_are_parsed_as_strings(tmp_path):
    assert load_yaml_settings(tmp_path, "targets: [007, no, 1.10]").targets == ("007", "no", "1.10")


def test_settings_round_trip_through_yaml(tmp_path):
    settings = resolve_settings(
        {"preset": "paper", "targets": ["a, b", "é $x", "007"], "train.lr": 1e-7}
    )
    yaml_io.write_settings(tmp_path / "copy.yaml", settings.values)
    assert resolve_settings(yaml_io.read_settings(tmp_path / "copy.yaml")) == settings


def test_default_preset_depends_on_data():
    assert resolve_settings(yaml_io.read_settings(REPOSITORY / "params.yaml")).preset == "demo"
    assert resolve_settings({"data": "pacs"}).preset == "laptop"


def test_parse_method_resolves_labeller():
    default_settings, htcl_settings = resolve_settings(), resolve_settings({"labeller": "htcl"})
    assert default_settings.parse_method("htcl") == ("htcl", "htcl")
    assert default_settings.parse_method("CORAL") == ("coral", "given")
    assert htcl_settings.parse_method("coral") == ("coral", "htcl")
    assert htcl_settings.parse_method("coral+given") == ("coral", "given")


def test_overrides_are_differences_from_preset():
    settings = resolve_settings(
        {"preset": "laptop", "train.steps": 400, "stage2.fvd.weight": 1, "seeds": 5}
    )
    assert settings.get_overrides() == {"stage2.fvd.weight": 1.0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {stepz: 1}", "Did you mean 'train.steps'"),
        ("steps: 1", "Choose from: train.steps"),
        ("stage2.coral.wieght: 1", "Did you mean 'stage2.coral.weight'"),
        ("train.steps: 2.5", "train.steps is '2.5', but must be a whole number"),
        ("train.lr: nan", "must be a number above 0"),
        ("train.lr: [1, 2]", "takes one value"),
        ("train.selection: swa", "Choose from: swad, best, last"),
        ("preset: labtop", "Did you mean 'laptop'"),
        ("methods: [coral+htlc]", "Unknown labeller 'htlc'"),
        ("methods: [moments]", "Unknown method"),
        ("seeds: []", "seeds is empty"),
        ("train: {steps: 1}\ntrain: {lr: 1}", "line 2.*train is given twice"),
        ("train:\n\tsteps: 1", "line 2 is not valid YAML"),
        ("preset = demo", "with a colon"),
    ],
)
def test_invalid_setting_raises_descriptive_error(tmp_path, text, message):
    with pytest.raises(RedomainError, match=message):
        load_yaml_settings(tmp_path, text)


def test_every_setting_is_documented():
    page = (REPOSITORY / "docs/settings.md").read_text()
    assert [key for key in resolve_settings().values if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    ("modules", "libraries"),
    [
        ("redomain.cli, redomain.scheduling", "torch pandas"),
        (
            "redomain.steps.fit, redomain.steps.predict, redomain.commands.table, "
            "redomain.commands.inspect",
            "snakemake dvc gdown matplotlib onnx",
        ),
    ],
)
def test_modules_do_not_import_heavy_dependencies(modules, libraries):
    code = (
        f"import sys, {modules}; "
        f"print(*[m for m in {libraries.split()} if m in sys.modules], end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == ""
