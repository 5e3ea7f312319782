"""Write docs/api.md from the docstrings."""

import inspect
from functools import cached_property
from pathlib import Path

import pplglm as pg
import pplglm.sklearn

SECTIONS = {
    "Fits": [
        "linear",
        "logistic",
        "glm",
        "fit_many",
        "ridge_path",
        "lasso_path",
        "fit_model",
        "sample_model",
    ],
    "Priors and optimizers": ["Ridge", "Lasso", "WeaklyInformative", "Jeffreys", "GradientDescent"],
    "Results": [
        "Fit",
        "FitCollection",
        "ModelFit",
        "RidgePath",
        "LassoPath",
        "load",
        "anova",
        "table",
        "convert_penalty",
    ],
    "Errors": ["Error", "DataError", "CollinearityError", "SeparationError", "ConvergenceError"],
}
MODULES = {
    "Closed forms": pg.closed_form,
    "NumPyro models": pg.models,
    "Plots": pg.plots,
    "scikit-learn": pplglm.sklearn,
}


def format_signature(item):
    if not callable(item) or (inspect.isclass(item) and issubclass(item, Exception)):
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(item).parameters.items()
        if name != "self"
    ]
    is_private = any(parameter.name.startswith("_") for parameter in parameters)
    return "" if is_private else str(inspect.Signature(parameters))


def format_docstring(item):
    return inspect.getdoc(item).replace("``", "`")


def generate_entry(name, item):
    yield f"### `{name}`"
    if format_signature(item):
        yield f"`{name}{format_signature(item)}`"
    yield format_docstring(item)
    members = [
        f"- **`{key}{format_signature(member)}`**: {' '.join(format_docstring(member).split())}"
        for key, member in (vars(item) if inspect.isclass(item) else {}).items()
        if inspect.isfunction(member) or isinstance(member, property | cached_property)
        if member.__doc__ and not key.startswith("_")
    ]
    if members:
        yield "\n".join(members)


def render_page():
    parts = ["# API", "`make docs` writes this page from the docstrings. `pg` is `pplglm`."]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names:
            parts += generate_entry(f"pg.{name}", getattr(pg, name))
    for title, module in MODULES.items():
        prefix = (
            "pplglm.sklearn" if module is pplglm.sklearn else f"pg.{module.__name__.split('.')[-1]}"
        )
        parts += [f"## {title}", format_docstring(module)]
        for name in module.__all__:
            parts += generate_entry(f"{prefix}.{name}", getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_page())
