from dataclasses import replace

import numpy as np
import pytest

from protonverify.core.grid import Grid
from protonverify.core.structures import Structures
from protonverify.core.volume import Volume
from protonverify.dose.beams_eye import BeamsEye
from protonverify.dose.calibration import GENERIC_CALIBRATION
from protonverify.dose.machine import GENERIC_BEAM_MODEL
from protonverify.dose.pencil import PencilBeamOperator
from protonverify.metrics.dvh import DoseVolumeHistogram
from protonverify.workflows.dose import PlanSettings, Site, make_plan
from support import ball, dose_of, filled, refused, spot_plan, water_cube

WATER = water_cube()


def hottest_mm(dose):
    return dose.grid.points_mm(dose.values > 0.9 * dose.values.max()).mean(axis=0)


def test_a_spot_leaves_its_energy_less_what_neutrons_and_photons_carry_off():
    dose = dose_of(spot_plan(120), WATER, physical=True)
    joules = dose.values.sum(dtype=float) * dose.grid.voxel_cc / 1000
    assert 0.96 < joules / (1e9 * 120 * 1.602e-13) < 0.99


def test_the_entrance_dose_of_a_field_follows_from_pstars_stopping_power():
    lattice_mm = np.stack(np.meshgrid(*[np.arange(-50, 51, 5)] * 2), axis=-1).reshape(-1, 2)
    dose = dose_of(spot_plan(100, lattice_mm), WATER, Grid.centred((1, 1, 1), 1, (0, -77, 0)), physical=True)
    protons_per_cm2 = 1e9 / 0.25 / (1 - 77 / 2000) / (1 - 77 / 2500)
    electronic_gy = protons_per_cm2 * 7.289 * 1.602e-10  # PSTAR: 7.289 MeV cm^2/g at 100 MeV
    assert 1 < dose.values.item() / electronic_gy < 1.12  # nuclear reactions add some


def test_a_spot_widens_by_about_two_percent_of_its_range():
    """Preston and Koehler's rule: 0.0225 of the range, at its end."""
    dose = dose_of(spot_plan(130), WATER, Grid.centred((1, 1, 241), 0.25, (0, 122.8 - 80, 0)), physical=True)
    sigma_mm = 0.25 * np.count_nonzero(dose.values > dose.values.max() / 2) / 2.355
    in_air_mm = GENERIC_BEAM_MODEL.at(np.array([130]), GENERIC_BEAM_MODEL.optics[:, 0, 1]).item() * 1.02
    assert sigma_mm == pytest.approx(np.hypot(in_air_mm, 0.0225 * 122.8), rel=0.07)


@pytest.mark.parametrize(
    ("gantry_deg", "expected_mm"), [(0, (20, -3.6, 30)), (90, (3.6, 20, 30)), (180, (-20, 3.6, 30))]
)
def test_a_spot_ends_where_its_gantry_coordinates_say(gantry_deg, expected_mm):
    dose = dose_of(spot_plan(100, [(20, 30)], gantry_deg), WATER, voxel_mm=1)
    assert hottest_mm(dose) == pytest.approx(expected_mm, abs=1)


def test_a_slab_of_lung_moves_the_peak_by_the_water_that_it_lacks():
    slab = filled(WATER.grid, lambda x, y, z: (y > -60) & (y < -20)) * (WATER.values == 0)
    fine = Grid.centred((9, 200, 9), 0.5)
    in_water, behind_lung = (
        hottest_mm(dose_of(spot_plan(100), ct, fine, physical=True))[1]
        for ct in (WATER, WATER.with_values(WATER.values - 750 * slab))
    )
    assert behind_lung - in_water == pytest.approx(40 * 0.75, abs=1)


def test_the_adjoint_is_the_transpose():
    rng = np.random.default_rng(0)
    beam = replace(
        spot_plan(0, rng.uniform(-20, 20, (30, 2)), 35).beams[0], energy_mev=rng.choice((90, 110), 30)
    )
    eye = BeamsEye.through(beam, WATER.grid, beam.position_mm, 20, 3, 2)
    operator = PencilBeamOperator(
        eye, eye.water_depth_mm(GENERIC_CALIBRATION.stopping_power(WATER)), GENERIC_BEAM_MODEL
    )
    protons = rng.random(30)
    dose = operator.forward(protons)
    weights = rng.random(dose.shape)
    assert operator.adjoint(weights) @ protons == pytest.approx((dose * weights).sum(), rel=1e-4)


def test_the_default_dose_is_rbe_weighted_and_for_the_whole_course():
    plan = replace(spot_plan(100), fractions=30)
    course = dose_of(plan, WATER)
    fraction = dose_of(plan, WATER, per_fraction=True, physical=True)
    assert course.values.max() == pytest.approx(33 * fraction.values.max())
    assert (course.kind.weighting, course.kind.period) == ("rbe", "course")
    assert (fraction.kind.weighting, fraction.kind.period) == ("physical", "fraction")


@pytest.mark.parametrize("gantry_deg", [(90, 270), (0, 50, 200)])
def test_a_plan_covers_its_target_evenly_and_spares_what_lies_beside(gantry_deg):
    target, beside = (
        Volume(ball(WATER.grid, *one), WATER.grid) for one in [(20, (10, 5, 0)), (8, (10, 5, 50))]
    )
    ct = WATER.with_values(WATER.values + 600 * ball(WATER.grid, 14, (52, 10, 5)))
    plan = make_plan(ct, Structures({"CTV": target}), PlanSettings("CTV", gantry_deg, dose_gy=3))
    dose = dose_of(plan, ct)
    covered = DoseVolumeHistogram.of(dose, target).summary()
    assert covered["mean_gy"] == pytest.approx(3, rel=0.005)
    assert 0.96 * 3 < covered["d98_gy"] < covered["d2_gy"] < 1.04 * 3
    assert DoseVolumeHistogram.of(dose, beside).summary()["mean_gy"] < 0.15


def test_another_machines_plan_needs_the_generic_model_by_name():
    plan = replace(spot_plan(100), machine="Gantry 2")
    with refused("Gantry 2"):
        dose_of(plan, WATER)
    assert dose_of(plan, WATER, site=Site(GENERIC_BEAM_MODEL)).values.any()


def test_beams_that_do_not_fit_the_ct_or_the_model_are_refused():
    with refused("misses the patient"):
        dose_of(spot_plan(100), WATER.shifted(np.array([0, 0, 400])), physical=True)
    with refused("covers 20 to 250 MeV"):
        dose_of(spot_plan(300), WATER, physical=True)
    cropped = Volume(WATER.values[:, 20:], Grid.centred(WATER.values[:, 20:].shape, 2, (0, 20, 0)))
    with refused("cuts through the patient"):
        dose_of(spot_plan(100), cropped, physical=True)


def test_a_target_outside_the_ct_is_refused():
    target = Volume(ball(WATER.grid, 10), WATER.grid.shifted((0, 0, 85)))
    with refused("outside the CT"):
        make_plan(WATER, Structures({"CTV": target}), PlanSettings("CTV", (0,)))


def test_gas_keeps_its_dose_on_a_grid_that_cuts_through_it():
    ct = water_cube(100)
    ct = ct.with_values(ct.values - 1000 * ball(ct.grid, 12))
    whole, half = (
        dose_of(spot_plan(110), ct, Grid.centred((20, 20, n), 2, (n - 20, 0, 0))) for n in (20, 10)
    )
    assert half.values == pytest.approx(whole.values[:, :, :10], rel=1e-3)
    assert half.values[10, 10, -1] > 0.3 * half.values.max()
