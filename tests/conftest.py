import jax
import matplotlib
import pytest
from helpers import simulate_frame
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 2)  # they stand in for GPUs
matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def data():
    return simulate_frame()
