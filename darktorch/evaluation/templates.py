"""Rendering of the self-contained HTML pages."""

from base64 import b64encode
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from darktorch.formatting import format_count


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return "–" if np.isnan(value) else f"{value:.3f}"
    return value if isinstance(value, str) else f"{value:,}"


def render_template(directory: Path, name: str, /, **context: Any) -> str:
    """Render the template `name` of `directory`, with all values escaped. It can include "report.css"."""
    loader = FileSystemLoader([directory, Path(__file__).parent])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "format_value": _format_value,
        "format_count": format_count,
        "base64": lambda data: b64encode(data).decode(),
        "file_name": lambda path: Path(path).name,
    }
    return environment.get_template(name).render(context).lstrip()
