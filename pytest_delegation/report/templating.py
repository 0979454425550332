"""The Jinja templates, named by their paths in the package. Those for HTML escape every value."""

from jinja2 import Environment, PackageLoader, StrictUndefined, Template, select_autoescape

from ..core.wording import module_name

_ENVIRONMENT = Environment(
    loader=PackageLoader("pytest_delegation", "."),
    autoescape=select_autoescape(["html.jinja"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
# The only way that a value gets into a Python script.
_ENVIRONMENT.filters["literal"] = repr
_ENVIRONMENT.filters["module_name"] = module_name


def template(name: str) -> Template:
    return _ENVIRONMENT.get_template(name)
