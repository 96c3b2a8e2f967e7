"""Paths of the package directory and the bundled workflow."""

from pathlib import Path

PACKAGE = Path(__file__).parent
# The workflow is inside the package in a wheel, and at the repository root in a checkout.
WORKFLOW = next(
    directory / "workflow"
    for directory in (PACKAGE, PACKAGE.parents[1])
    if (directory / "workflow").is_dir()
)
