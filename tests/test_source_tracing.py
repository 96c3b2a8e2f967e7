"""Which edits of a user's code change a job's key."""

import importlib
from dataclasses import fields, replace
from pathlib import Path

import pytest

import redomain
from helpers import TINY_SETTINGS
from redomain import RedomainError, custom
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.config.settings import Augment, Train, resolve_settings

METHOD = """
"A docstring."
import numpy
import beside
from .helpers import SIGN
from .deep.inner import SCALE

class Mine:
    def losses(self):
        "Another docstring."
        return SIGN * 2  # a comment
"""
FILES = {
    "custom/mine.py": METHOD,
    "custom/helpers/__init__.py": "from .signs import SIGN",
    "custom/helpers/signs.py": "SIGN = 1",
    "custom/deep/__init__.py": "",
    "custom/deep/inner.py": "SCALE = 1",
    "custom/data/weights.json": "[1]",
    "custom/unused.py": "",
    "custom/table.yaml": "rows: [erm]",
    "beside.py": "from package import module",
    "package/module.py": "",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def compute_key(module="redomain.custom.mine"):
    importlib.invalidate_caches()
    custom.refresh()
    return compute_source_digest(module)


@pytest.mark.parametrize("name", FILES)
def test_an_edit_changes_the_key_if_the_method_can_reach_it(name):
    before, builtin = compute_key(), compute_key("redomain.methods.erm")
    Path(name).write_text(FILES[name] + "\nEDITED = 1")
    assert (compute_key() == before) == (name in ("custom/unused.py", "custom/table.yaml"))
    assert compute_key("redomain.methods.erm") == builtin


@pytest.mark.parametrize(
    ("old", "new", "is_neutral"),
    [
        ("docstring", "text", True),
        ("a comment", "a remark", True),
        ("SIGN * 2", "(\n SIGN*2\n)", True),
        ("* 2", "* 2.0", False),
        ("* 2", "* 0", False),
        ("* 2", "+ 2", False),
    ],
)
def test_only_the_syntax_tree_counts(old, new, is_neutral):
    before = compute_key()
    Path("custom/mine.py").write_text(METHOD.replace(old, new))
    assert (compute_key() == before) == is_neutral


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("import sys; sys.path.append('lib'); import far", "lib/far.py"),
        ("import importlib; importlib.import_module('far')", "far.py"),
        ("from .listed import *", "custom/listed/member.py"),
        ("import library", "library/table.txt"),
        ("import compiled", "compiled.so"),
        ("import __main__", "custom/prompts.md"),
    ],
)
def test_an_indirect_dependency_changes_the_key(method, name):
    files = {"custom/listed/__init__.py": "__all__ = ['member']", "library/__init__.py": ""}
    files |= {"custom/mine.py": method, "custom/draft.py": "class Draft(:", name: "A = 1"}
    for path, text in files.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)
    before = compute_key()
    Path(name).write_text("A = 22")
    Path("custom/mine.py").touch()  # as a new process would, read everything again
    assert compute_key() != before


def test_a_dynamic_import_may_reach_any_custom_module():
    Path("custom/mine.py").write_text("import importlib")
    before = compute_key()
    Path("custom/unused.py").write_text("EDITED = 1")
    assert compute_key() != before


def test_a_missing_module_is_an_error():
    with pytest.raises(RedomainError, match=r"redomain\.methods\.absent has no source"):
        compute_source_digest("redomain.methods.absent")


def test_a_faulty_file_blocks_only_its_own_method():
    Path("custom/pair.py").write_text("class Pair:\n def __init__(self, *, x: tuple = (1, 2)): ...")
    Path("custom/draft.py").write_text("class Draft(:")
    assert resolve_settings({"methods": "erm,mine"}).methods == ("erm", "mine")
    for settings in ({"methods": "pair"}, {"stage2.pair.x": 1}):
        with pytest.raises(RedomainError, match=r"pair\.py, line 2: x needs a plain default"):
            resolve_settings(settings)


@pytest.mark.parametrize("labeller", ["htcl", "ipirm"])
def test_stage_1_does_not_read_the_defaults_of_stage_2(prepared, monkeypatch, labeller):
    def compute_labels(name):
        file = redomain.labels(prepared, name, labeller, settings=TINY_SETTINGS)
        return file.read_bytes()

    expected = compute_labels("before")
    changes = {"weight_decay": 0.5, "optimizer": "sgd", "lr_decay_at": (0.1,), "epochs": 3}
    for changed in (replace(Train(), **changes), Augment(0.1, False, 0.9, 0.9)):
        defaults = tuple(getattr(changed, field.name) for field in fields(changed))
        monkeypatch.setattr(type(changed).__init__, "__defaults__", defaults)
    assert compute_labels("after") == expected
