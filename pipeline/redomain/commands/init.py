"""Creates a project directory for `snakemake` and `dvc repro`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from redomain.errors import RedomainError, format_truncated_list
from redomain.locations import WORKFLOW
from redomain.utils.filesystem import PathLike
from redomain.utils.progress import log_debug

# Relative to the parent of WORKFLOW, in both a wheel and a checkout.
_ENTRY_FILES = ("Snakefile", "dvc.yaml", "params.yaml", ".dvcignore", "workflow/profiles")
_GITIGNORE_PATTERNS = ("/data/", "/results/", ".snakemake/", "__pycache__/", "/dvc_plots/")


def init(folder: PathLike) -> Path:
    """Copy the workflow's entry files to `folder`, initialise git and DVC, and return its path.

    Raises:
        RedomainError: If an entry file already exists, git is not installed, or git or DVC fails.
    """
    directory = Path(folder).expanduser()
    if existing_names := [
        name for name in (*_ENTRY_FILES, "profiles") if os.path.lexists(directory / name)
    ]:
        raise RedomainError(
            f"{directory} already has {format_truncated_list(existing_names, 6)}. "
            "Give a new directory."
        )
    if not shutil.which("git"):
        raise RedomainError("DVC needs git, which is not on the PATH. Install it.")
    directory.mkdir(parents=True, exist_ok=True)

    def run_command(*command: str) -> subprocess.CompletedProcess[str]:
        log_debug(f"Running `{' '.join(command)}` in {directory}")
        environment = os.environ | {"DVC_NO_ANALYTICS": "1"}
        return subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True
        )

    # Exit code 1: the path is inside a repository and is not ignored.
    is_tracked = run_command("git", "check-ignore", "--quiet", ".dvc").returncode == 1
    commands: list[tuple[str, ...]] = [] if is_tracked else [("git", "init")]
    dvc = (sys.executable, "-m", "dvc")
    if not (directory / ".dvc").exists():
        is_subdirectory = is_tracked and not (directory / ".git").exists()
        commands += [(*dvc, "init", *["--subdir"] * is_subdirectory)]
    commands += [(*dvc, "config", f"core.{key}", "false") for key in ("check_update", "analytics")]
    commands.append(("git", "add", ".dvc/config"))  # DVC staged it with analytics enabled
    for command in commands:
        if (result := run_command(*command)).returncode:
            raise RedomainError(f"`{' '.join(command)}` failed: {' '.join(result.stderr.split())}")

    for name in _ENTRY_FILES:
        source = WORKFLOW.parent / name
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, directory / name)
    # Snakemake looks for the default profile in profiles/.
    (directory / "profiles").symlink_to("workflow/profiles")
    with (directory / ".gitignore").open("a", encoding="utf-8") as gitignore:
        gitignore.write("\n" * bool(gitignore.tell()) + "\n".join(_GITIGNORE_PATTERNS) + "\n")
    return directory
