"""Train image classifiers that work on domains they never saw."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from redomain.errors import RedomainError
from redomain.utils import progress  # noqa: F401 (configures the logger "redomain")

if TYPE_CHECKING:
    from redomain.commands.audit import audit
    from redomain.commands.clean import clean
    from redomain.commands.figure import figure
    from redomain.commands.init import init
    from redomain.commands.inspect import inspect
    from redomain.commands.run import run
    from redomain.commands.status import status
    from redomain.commands.table import table
    from redomain.commands.write_report import write_report
    from redomain.data.download import download
    from redomain.integrations.model import load_model
    from redomain.integrations.torch_datasets import attach, domain_datasets
    from redomain.steps.assign import assign
    from redomain.steps.evaluate import evaluate
    from redomain.steps.export import export
    from redomain.steps.features import features
    from redomain.steps.fit import fit
    from redomain.steps.heterogeneity import heterogeneity
    from redomain.steps.labels import labels
    from redomain.steps.predict import predict
    from redomain.steps.prepare import prepare
    from redomain.steps.split import split
    from redomain.steps.train import train

__version__ = "0.1.0"
__all__ = [
    "RedomainError",
    "assign",
    "attach",
    "audit",
    "clean",
    "domain_datasets",
    "download",
    "evaluate",
    "export",
    "features",
    "figure",
    "fit",
    "heterogeneity",
    "init",
    "inspect",
    "labels",
    "load_model",
    "predict",
    "prepare",
    "run",
    "split",
    "status",
    "table",
    "train",
    "write_report",
]
_COMMANDS = {
    "audit",
    "clean",
    "figure",
    "init",
    "inspect",
    "run",
    "status",
    "table",
    "write_report",
}
_OTHER_MODULES = {
    "attach": "integrations.torch_datasets",
    "domain_datasets": "integrations.torch_datasets",
    "download": "data.download",
    "load_model": "integrations.model",
}


def __getattr__(name: str) -> Any:
    # Functions are imported on first access, so that planning and `--help` do not import torch.
    if name not in __all__:
        raise AttributeError(f"module 'redomain' has no attribute {name!r}")
    package = "commands" if name in _COMMANDS else "steps"
    module = _OTHER_MODULES.get(name, f"{package}.{name}")
    function = getattr(import_module(f"redomain.{module}"), name)
    return import_module("redomain.integrations.arguments").wrap_public_function(function)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
