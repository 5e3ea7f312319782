"""Put arrays on devices, and record what comes back. Without a GPU, the devices are CPUs."""

from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pplglm.core.devices import is_on_device

ROW_COUNT = 4004


def shard_rows(array, axes=("rows",)):
    """Spread ``array`` over all the devices, as a user would, and keep its dtype."""
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    with jax.enable_x64(True):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))


@contextmanager
def record_transfers():
    """Yield a list of the NumPy arrays that are copied from the devices."""
    array_type, copies = type(jax.numpy.zeros(1)), []
    convert = array_type.__array__

    def convert_and_record(array, *args, **kwargs):
        copy = convert(array, *args, **kwargs)
        if is_on_device(array):
            copies.append(copy)
        return copy

    with mock.patch.object(array_type, "__array__", convert_and_record):
        yield copies


def call_on_both(function, *arrays, **keywords):
    """Return the results for sharded and for NumPy arrays. No rows may be copied to the host."""
    arguments = jax.tree.map(
        lambda x: shard_rows(x) if isinstance(x, np.ndarray) else x, (arrays, keywords)
    )
    with record_transfers() as copies:
        result = function(*arguments[0], **arguments[1])
    assert copies, "nothing ran on the devices"
    assert max(max(copy.shape, default=1) for copy in copies) < len(arrays[0]) / 4
    return result, function(*arrays, **keywords)


def assert_agrees(fit, expected):
    """Within 1e-6 standard errors, and those to 1e-6."""
    np.testing.assert_array_less(abs(fit.coef - expected.coef), 1e-6 * expected.stderr)
    np.testing.assert_allclose(fit.stderr, expected.stderr, rtol=1e-6)
