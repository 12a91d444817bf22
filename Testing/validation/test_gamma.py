import numpy as np
import pymedphys
import pytest

from protonverify.core.grid import Grid
from protonverify.core.structures import Structures
from protonverify.core.volume import Volume
from protonverify.metrics.gamma import GammaCriterion, gamma_index, pass_percent
from protonverify.workflows.dose import PlanSettings, make_plan
from support import ball, dose_of, water_cube


@pytest.fixture(scope="module")
def doses():
    """A plan, and its delivery with a shift, a range error and an output error, on another grid."""
    ct = water_cube(100)
    plan = make_plan(
        ct, Structures({"CTV": Volume(ball(ct.grid, 16), ct.grid)}), PlanSettings("CTV", (0, 80))
    )
    on_the_day = ct.with_values(ct.values + 40 * (ct.values == 0)).shifted(np.array([1.5, 0, 3.2]))
    delivered = dose_of(plan, on_the_day, Grid.centred((40, 46, 46), 2.5))
    planned = dose_of(plan, ct, Grid.centred((26, 32, 32), 3))
    return planned, delivered.shifted(np.array([0, 0, 2.6])).with_values(1.02 * delivered.values)


@pytest.mark.parametrize(("percent", "distance_mm"), [(3, 3), (2, 2), (1, 3)])
def test_pass_rates_are_within_0_3_points_of_pymedphys(doses, percent, distance_mm, record_property):
    criterion = GammaCriterion(percent, distance_mm)
    axes_and_values = [
        part
        for dose in doses
        for part in (tuple(mm.ravel().astype(float) for mm in dose.grid.coordinates_mm()[::-1]), dose.values)
    ]
    peers = pymedphys.gamma(
        *axes_and_values,
        percent,
        distance_mm,
        lower_percent_dose_cutoff=criterion.threshold_percent,
        interp_fraction=criterion.steps_per_distance,
        max_gamma=1.1,
    )
    found = pass_percent(gamma_index(*doses, criterion))
    expected = 100 * np.mean(peers[~np.isnan(peers)] <= 1)
    record_property("pass_percent", (found, expected))
    assert 20 < expected < 99.5
    assert found == pytest.approx(expected, abs=0.3)
