"""Contoured solids in a linear dose gradient on a 3 mm grid, after Nelms et al. (2015)."""

import numpy as np
import pytest

from protonverify.core.grid import Grid
from protonverify.core.volume import Dose
from protonverify.metrics.dvh import DoseVolumeHistogram
from support import circle, filled, outlined

GRID = Grid.centred((31, 31, 31), 3, (20.7, -29.6, 0.9))
RADIUS_MM = {
    "sphere": lambda z_mm: np.sqrt(np.clip(24**2 - z_mm**2, 0, None)),
    "cylinder": lambda z_mm: np.full_like(z_mm, 18),
    "cone": lambda z_mm: (24 - z_mm) / 2,
}


@pytest.mark.parametrize("axis", [0, 2], ids=["across", "along"])
@pytest.mark.parametrize("solid", RADIUS_MM)
def test_dvh_points_are_within_1_percent_of_the_analytic_ones(tmp_path, solid, axis, record_property):
    heights_mm = np.arange(-22.5, 24, 3)
    mask = outlined(
        tmp_path, [circle(r, z) for r, z in zip(RADIUS_MM[solid](heights_mm), heights_mm, strict=True)]
    )
    dose = Dose(filled(GRID, lambda x, y, z: 60 + 0.6 * (x - 20, y, z)[axis]), GRID)  # 1% a mm
    found = DoseVolumeHistogram.of(dose, mask).summary((55, 65))

    offsets_mm = np.arange(-23.99, 24, 0.02)
    radii_mm = RADIUS_MM[solid](offsets_mm)
    chords_mm = 2 * np.sqrt(np.clip(radii_mm**2 - offsets_mm[:, None] ** 2, 0, None))
    cubic_cm = 0.02 * (np.pi * radii_mm**2 if axis else 0.02 * chords_mm.sum(axis=1)) / 1000
    doses_gy, below = 60 + 0.6 * offsets_mm, np.cumsum(cubic_cm) / cubic_cm.sum()
    expected = {
        "volume_cc": cubic_cm.sum(),
        "mean_gy": np.average(doses_gy, weights=cubic_cm),
        "d98_gy": np.interp(0.02, below, doses_gy),
        "d2_gy": np.interp(0.98, below, doses_gy),
        "d0.03cc_gy": np.interp(1 - 0.03 / cubic_cm.sum(), below, doses_gy),
    }
    errors = {name: 100 * (found[name] / value - 1) for name, value in expected.items()}
    errors |= {
        f"v{gy}": found[f"v{gy}_percent"] - 100 * (1 - np.interp(gy, doses_gy, below)) for gy in (55, 65)
    }
    record_property("worst_error_percent", max(errors.items(), key=lambda entry: abs(entry[1])))
    assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=1)
