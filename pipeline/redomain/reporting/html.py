"""Renders the Jinja2 templates. Every page is self-contained: no external resource, no script."""

import base64
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jinja2

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def render_template(template_name: str, /, **context: Any) -> str:
    """Render a file of `TEMPLATE_DIRECTORY`, HTML-escaping the values in `context`."""
    return _create_environment().get_template(template_name).render(context)


def list_template_files() -> list[Path]:
    """Return the paths of all templates, sorted."""
    return sorted(TEMPLATE_DIRECTORY.glob("*.jinja"))


@cache
def _create_environment() -> jinja2.Environment:
    import jinja2  # deferred: planning imports this module, but renders no page

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["thousands"] = "{:,}".format
    environment.filters["percent"] = "{:.1f}%".format
    return environment
