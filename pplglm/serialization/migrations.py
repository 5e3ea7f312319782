"""Migrate the content of a file from an earlier format version, preserving every number."""

from pplglm.serialization.values import Json


def migrate_content(content: Json, format_version: int) -> Json:
    for migrate in (_migrate_format_1, _migrate_format_2, _migrate_format_3)[format_version - 1 :]:
        content = migrate(content)
    return content


def _migrate_format_1(content: Json) -> Json:
    """Migrate format 1, in which only linear fits had t quantiles or precision weights."""
    is_linear = content["family"] == {"name": "linear", "trial": None}
    content["family"]["has_likelihood_weights"] = not is_linear
    if (robust := content["robust_covariance"]) and not is_linear:
        robust["df"] = None
    if groups := content["group_effects"]:
        groups.setdefault("absorbs_sigma", False)
        groups |= {"covariance_bias": None, "variance_errors": None}
    return content


def _migrate_format_2(content: Json) -> Json:
    """Migrate format 2, in which every fit had one linear predictor and its family's own link."""
    content["family"]["variant"] = {}
    content["centring"]["predictors"], content["data"]["classes"] = None, []
    for group in content["columns"].get("groups", ()):
        group["predictor"] = 0
    return content


def _migrate_format_3(content: Json) -> Json:
    """Migrate format 3, which had no smooths and no absorbed factors."""
    content["prior"]["smoothing"] = content["fixed_effects"] = None
    content["columns"]["absorbed"], content["data"]["absorbed"] = [], 0
    return content
