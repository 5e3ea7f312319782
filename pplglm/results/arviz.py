"""Convert draws to the xarray ``DataTree`` that ArviZ takes."""

import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pplglm.core.types import Array
from pplglm.sampling.target import Draws, SamplingOptions

if TYPE_CHECKING:  # slow to import
    from xarray import DataTree

type Variables = dict[str, tuple[tuple[str, ...], Array]]
"""By name: the dimensions after chain and draw, and the values with a row for each draw."""

type Coordinates = dict[str, list[str] | Array]
"""The labels of each dimension. A dimension without an entry is labelled by position."""


def create_data_tree(
    draws: Draws,
    options: SamplingOptions,
    groups: dict[str, Variables],
    data_groups: dict[str, Variables],
    coordinates: Coordinates,
) -> "DataTree":
    """Build a dataset for each nonempty group. Those of ``data_groups`` have no draw axis."""
    import xarray as xr  # slow to import

    defaults = {"approximate": 0, "seed": options.seed, "inference_library": "pplglm"}
    attributes = defaults | draws.attributes

    def create_dataset(variables: Variables, draw_sizes: dict[str, int]) -> xr.Dataset:
        arrays = {}
        for name, (dimensions, values) in variables.items():
            shape = (*draw_sizes.values(), *values.shape[1:]) if draw_sizes else values.shape
            arrays[name] = (*draw_sizes, *dimensions), values.reshape(shape)
        dataset = xr.Dataset(arrays, attrs=attributes)
        return dataset.assign_coords(
            {name: coordinates.get(str(name), range(size)) for name, size in dataset.sizes.items()}
        )

    statistics: Variables = {
        name: ((), values.ravel()) for name, values in draws.statistics.items()
    }
    datasets = {
        name: create_dataset(variables, {"chain": options.chains, "draw": options.draws})
        for name, variables in (groups | {"sample_stats": statistics}).items()
        if variables
    }
    datasets |= {name: create_dataset(values, {}) for name, values in data_groups.items() if values}
    tree = xr.DataTree.from_dict(datasets)
    tree.attrs = dict(attributes.items())
    return tree


def create_arviz_names(names: Iterable[str], reserved: Collection[str] = ()) -> dict[str, str]:
    """Map ``names`` to unique ones with no slash, avoiding ``reserved`` and ArviZ's dimensions."""
    original_names = dict.fromkeys(names)
    arviz_names, used_names = dict[str, str](), set(reserved)
    for original_name in original_names:
        name = original_name.replace("/", ".")
        while (
            re.fullmatch(r"chain|draw|.*_dim_\d+", name)
            or name in used_names
            or (name != original_name and name in original_names)
        ):
            name += "_"
        arviz_names[original_name] = name
        used_names.add(name)
    return arviz_names


def convert_to_storable(values: pd.Series) -> Array:
    """Convert ``values`` to a dtype that netCDF can store. Labels become strings."""
    if (array := values.to_numpy()).dtype.kind in "fiubM":
        return array
    if pd.api.types.is_numeric_dtype(values):
        return values.to_numpy(float, na_value=np.nan)
    return values.astype(str).to_numpy(object, na_value="nan")
