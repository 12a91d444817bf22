import numpy as np
import pytest

from protonverify.core.grid import Grid
from protonverify.core.volume import Volume
from support import dose_of, filled, spot_plan

# CSDA ranges in liquid water, from NIST's PSTAR.
PSTAR_MM = {70: 40.80, 100: 77.18, 150: 157.7, 200: 259.6, 230: 329.5}


@pytest.mark.parametrize("engine", ["pencil", "monte-carlo"])
@pytest.mark.parametrize("energy_mev", PSTAR_MM)
def test_the_distal_80_percent_depth_is_within_1_mm_of_pstar(energy_mev, engine, record_property):
    tank = Grid.centred((60, 380, 60), (2, 1, 2), (0, 180, 0))
    ct = Volume(filled(tank, lambda x, y, z: np.where(y > 0, 0, -1000)), tank)
    grid = Grid.centred((60, 1440, 60), (2, 0.25, 2), (0, 180, 0))
    curve = dose_of(spot_plan(energy_mev), ct, grid, engine=engine, uncertainty_percent=5).values.sum(
        axis=(0, 2)
    )
    depth_mm, distal = grid.coordinates_mm()[1].ravel(), slice(None, curve.argmax(), -1)
    error_mm = np.interp(0.8 * curve.max(), curve[distal], depth_mm[distal]) - PSTAR_MM[energy_mev]
    record_property("error_mm", error_mm)
    assert abs(error_mm) < 1
