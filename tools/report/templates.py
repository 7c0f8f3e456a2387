"""The Jinja templates that lie beside this module. Every string that they are given stays text."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from patchmill.ingest.base.wording import counted, written
from patchmill.tools.scores.names import difference, figure, interval, verdict, worst_first

COLOURS = 8
"""As many as `style.css` defines."""


def line_style(colour: int) -> str:
    """CSS classes. When the colours run out, they come again dashed."""
    repeat, colour = divmod(colour, COLOURS)
    return f"c{colour} dashed" if repeat % 2 else f"c{colour}"


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s"


_environment = Environment(
    loader=PackageLoader("patchmill.tools.report", ""),
    autoescape=True,
    # A name may hold control characters, or bytes that are no Unicode.
    finalize=lambda value: value if isinstance(value, Markup) else written(str(value)),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
for _function in counted, difference, duration, figure, interval, line_style, verdict, worst_first:
    _environment.globals[_function.__name__] = _function


def render(template: str, /, **values: object) -> Markup:
    return Markup(_environment.get_template(template).render(values))
