from dataclasses import replace

import numpy as np
import pytest

from protonverify.core.grid import Grid
from protonverify.core.sampling import box_mask
from protonverify.core.volume import Dose, DoseKind, Volume
from protonverify.metrics.agreement import compare_doses, compare_images
from protonverify.metrics.dvh import DoseVolumeHistogram
from protonverify.metrics.gamma import GammaCriterion, gamma_index
from support import ball, filled, gaussian_dose, refused, water_cube

GRID = Grid.centred((40, 44, 48), 2)


def test_gamma_on_a_slope_is_the_distance_to_that_slope():
    reference = Dose(filled(GRID, lambda x, y, z: 53 + x), GRID)  # 1% of the maximum a mm
    gamma = gamma_index(reference, reference.with_values(reference.values + 3), GammaCriterion(3, 3))
    assert gamma.values[20, 22, 10:38] == pytest.approx(3 / np.hypot(3, 3), abs=0.01)
    assert np.isnan(gamma.values[:, :, 0]).all()


def test_local_gamma_fails_an_error_in_the_low_dose_that_global_gamma_passes():
    reference = Dose(filled(GRID, lambda x, y, z: np.where(x < 0, 2, 0.5)), GRID)
    evaluated = reference.with_values(reference.values + 0.02)
    for local, expected in ((False, 0.02 / 0.06), (True, 0.02 / 0.015)):
        assert gamma_index(reference, evaluated, GammaCriterion(local=local)).values[
            20, 22, 40
        ] == pytest.approx(expected, rel=1e-3)


def test_isodose_dice_equals_the_overlap_of_two_spheres():
    grid = GRID.with_spacing(1)
    metrics = compare_doses(gaussian_dose(grid), gaussian_dose(grid, (4, 0, 0)), GammaCriterion()).metrics
    for level in (10, 50, 75):
        apart = 4 / (12 * np.sqrt(-2 * np.log(level / 100)))  # in radii
        assert metrics[f"dice_{level}"] == pytest.approx(1 - 3 * apart / 4 + apart**3 / 16, abs=0.01)


def test_errors_are_reference_minus_evaluated():
    reference = gaussian_dose(GRID)
    metrics = compare_doses(
        reference, reference.with_values(reference.values + 0.1), GammaCriterion()
    ).metrics
    assert [metrics[name] for name in ("rmse_gy", "mae_gy", "me_gy")] == pytest.approx([0.1, 0.1, -0.1])


def test_unlike_doses_compare_only_when_normalised():
    reference = replace(gaussian_dose(GRID), kind=DoseKind(period="course"))
    fraction = replace(gaussian_dose(GRID, peak_gy=0.1), kind=DoseKind(period="fraction"))
    with refused("unlike"):
        compare_doses(reference, fraction, GammaCriterion())
    assert compare_doses(reference, fraction, GammaCriterion(), normalise=True).metrics["rmse"] < 1e-6


def test_unmeasured_dose_is_left_out_and_its_share_is_reported():
    reference, half = gaussian_dose(GRID), Grid.centred((40, 44, 24), 2, (24, 0, 0))
    measured = replace(
        reference, values=reference.values * filled(GRID, lambda x, y, z: x > 0), measured=half
    )
    metrics = compare_doses(reference, measured, GammaCriterion()).metrics
    assert (metrics["rmse_gy"], metrics["gamma_pass_percent"], metrics["compared_percent"]) == (0, 100, 50)


def test_the_zeros_around_a_measured_box_do_not_leak_into_it():
    box = Grid.centred((20, 20, 20), 2, (1.5, 0, 0))
    measured = Dose(box_mask(box, GRID).astype(np.float32), GRID, measured=box)
    fine = GRID.with_spacing(0.7)
    assert (
        compare_doses(Dose(np.ones(fine.shape), fine), measured, GammaCriterion()).metrics["rmse_gy"] < 1e-5
    )


def test_doses_that_lie_apart_are_refused():
    with refused("no region in common"):
        compare_doses(gaussian_dose(GRID), gaussian_dose(GRID).shifted(np.full(3, 500)), GammaCriterion())


def test_image_errors_count_the_body_alone():
    reference = water_cube(40)
    evaluated = reference.with_values(reference.values + np.where(reference.values == 0, 20, 300))
    assert compare_images(reference, evaluated) == {
        "rmse_hu": 20,
        "mae_hu": 20,
        "me_hu": -20,
        "compared_percent": 100,
    }


def test_the_dvh_of_a_sphere_in_a_gaussian_is_analytic():
    fine = GRID.with_spacing(0.8)
    histogram = DoseVolumeHistogram.of(gaussian_dose(GRID.with_spacing(1)), Volume(ball(fine, 20), fine))
    for percent in (2, 50, 98):
        radius_mm = 20 * (percent / 100) ** (1 / 3)
        dose_gy = 2 * np.exp(-(radius_mm**2) / (2 * 12**2))
        assert histogram.dose_to_percent(percent) == pytest.approx(dose_gy, abs=0.01)
        assert histogram.percent_receiving(dose_gy) == pytest.approx(percent, abs=1)
    assert histogram.summary()["volume_cc"] == pytest.approx(4 / 3 * np.pi * 8, rel=0.01)


def test_a_structure_that_leaves_the_dose_grid_gets_no_dose_figures():
    wide = Grid.centred((40, 44, 90), 2)
    summary = DoseVolumeHistogram.of(gaussian_dose(GRID), Volume(ball(wide, 15, (48, 0, 0)), wide)).summary()
    assert set(summary) == {"volume_cc", "outside_dose_percent"}
    assert summary["outside_dose_percent"] == pytest.approx(50, abs=2)
