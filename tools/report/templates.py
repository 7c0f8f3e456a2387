"""The Jinja templates that lie beside this module. Every string that they are given stays text."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from patchmill.ingest.base.wording import written

_environment = Environment(
    loader=PackageLoader("patchmill.tools.report", ""),
    autoescape=True,
    # A name may hold control characters, or bytes that are no Unicode.
    finalize=lambda value: value if isinstance(value, Markup) else written(str(value)),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, /, **values: object) -> Markup:
    return Markup(_environment.get_template(template).render(values))
