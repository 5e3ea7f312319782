"""A deterministic panel of workers in plants, for which fixest's results are recorded."""

import numpy as np
from saved_fit_cases import create_frame


def create_panel(component_count=1):
    """Each worker has four rows and one region. Few move, and none between components."""
    index = np.arange(600)
    worker, plant_count = index // 4, 30 // component_count
    plant = (worker // 5 + (index**2 % 7 == 1)) % plant_count
    plant += plant_count * (worker * component_count // 150)
    data = create_frame(len(index))
    return data.assign(worker=worker, plant=plant, region=worker % 12, hit=data.label == "yes")
