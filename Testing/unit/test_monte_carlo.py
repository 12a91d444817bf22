from dataclasses import replace

import numba
import numpy as np
import pytest

from protonverify.core.grid import Grid
from protonverify.core.plan import RangeShifter
from protonverify.core.sampling import blur
from protonverify.core.volume import Dose, Volume
from protonverify.dose.machine import GENERIC_BEAM_MODEL
from protonverify.metrics.gamma import GammaCriterion, gamma_index, pass_percent
from protonverify.workflows.dose import Site
from support import ball, dose_of, filled, refused, spot_plan, water_cube

WATER = water_cube()
LATTICE_MM = np.stack(np.meshgrid(*[np.arange(-20, 21, 5)] * 2), axis=-1).reshape(-1, 2)


def monte_carlo(plan, ct=WATER, grid=None, uncertainty_percent=1, **settings):
    return dose_of(plan, ct, grid, engine="monte-carlo", uncertainty_percent=uncertainty_percent, **settings)


def depth_dose(dose):
    return dose.values.sum(axis=(0, 2), dtype=float)


def range_mm(dose):
    curve, depth_mm = depth_dose(dose), dose.grid.coordinates_mm()[1].ravel() + 80
    distal = slice(None, curve.argmax(), -1)
    return np.interp(0.8 * curve.max(), curve[distal], depth_mm[distal])


def sigma_mm(dose, depth_mm):
    """Of the core, from its width at half height."""
    profile = dose.values[:, round(dose.grid.to_index((0, depth_mm - 80, 0))[1])].sum(axis=0)
    x_mm, peak = dose.grid.coordinates_mm()[0].ravel(), profile.argmax()
    halves = (
        np.interp(profile.max() / 2, profile[side], x_mm[side]) for side in (np.s_[:peak], np.s_[:peak:-1])
    )
    return abs(np.subtract(*halves)) / 2.355


def test_a_spot_leaves_its_energy_less_what_neutrons_and_nuclei_take():
    dose = monte_carlo(spot_plan(120), physical=True)
    joules = dose.values[WATER.values == 0].sum(dtype=float) * dose.grid.voxel_cc / 1000
    assert 0.95 < joules / (1e9 * 120 * 1.602e-13) < 0.98


def test_the_depth_dose_agrees_with_the_analytic_one():
    curves = [depth_dose(one(spot_plan(130), WATER)) for one in (monte_carlo, dose_of)]
    plateau = slice(12, 55)
    assert curves[0][plateau] == pytest.approx(curves[1][plateau], rel=0.05)
    assert curves[0].argmax() == pytest.approx(curves[1].argmax(), abs=1)


def test_a_thin_beam_widens_as_preston_and_koehler_measured():
    optics = GENERIC_BEAM_MODEL.optics * (1, 0.01, 0, 0, 0.01, 0, 0)
    site = Site(replace(GENERIC_BEAM_MODEL, optics=optics))
    dose = monte_carlo(
        spot_plan(130), water_cube(160, 4), Grid.centred((3, 90, 121), (0.5, 2, 60)), site=site
    )
    assert sigma_mm(dose, 121) == pytest.approx(0.0225 * 122.8, rel=0.08)


def test_a_spot_diverges_as_its_beam_model_says():
    optics = np.tile([1, 3, 0.01, 0.5, 3, 0.01, 0.5], (len(GENERIC_BEAM_MODEL.optics), 1, 1))
    site = Site(replace(GENERIC_BEAM_MODEL, optics=optics, plane_mm=500))
    drift_mm = 0.01 * (500 - 75)
    dose = monte_carlo(spot_plan(130), site=site, uncertainty_percent=1.5)
    assert sigma_mm(dose, 5) == pytest.approx(np.sqrt(9 + 3 * drift_mm + drift_mm**2 + 4 / 12), rel=0.03)


@pytest.mark.parametrize(
    ("gantry_deg", "couch_deg", "position"), [(35, 20, "HFS"), (250, 290, "FFP"), (90, 0, "HFDL")]
)
def test_an_oblique_spot_ends_where_the_pencil_beam_does(gantry_deg, couch_deg, position):
    plan = spot_plan(100, [(15, -25)], gantry_deg, couch_deg, position)
    ct = WATER.with_values(WATER.values + 800 * ball(WATER.grid, 70) * ~ball(WATER.grid, 60))
    ends_mm = [
        dose.grid.points_mm(dose.values > 0.85 * dose.values.max()).mean(axis=0)
        for dose in (monte_carlo(plan, ct), dose_of(plan, ct))
    ]
    assert ends_mm[0] == pytest.approx(ends_mm[1], abs=1.2)


def test_dose_is_to_water_so_it_does_not_jump_in_lung_or_bone():
    hu = filled(WATER.grid, lambda x, y, z: 1000 * ((y > -50) & (y < -40)) - 750 * ((y > -30) & (y < -20)))
    curve = depth_dose(
        monte_carlo(spot_plan(200), WATER.with_values(WATER.values + hu * (WATER.values == 0)))
    )
    assert np.abs(np.diff(curve[15:45]) / curve[15:44]).max() < 0.03


def shifted(plan, water_mm, distance_mm):
    spots = np.ones(len(plan.beams[0].meterset))
    return replace(
        plan,
        beams=(
            replace(plan.beams[0], range_shifter=RangeShifter("RS", water_mm * spots, distance_mm * spots)),
        ),
    )


def test_a_range_shifter_shortens_the_range_and_widens_the_spot_with_the_air_gap():
    open_beam = monte_carlo(spot_plan(130))
    near, far = (monte_carlo(shifted(spot_plan(130), 40, mm), uncertainty_percent=2) for mm in (90, 390))
    assert range_mm(open_beam) - range_mm(near) == pytest.approx(40, abs=0.5)
    # Highland's angle for 41 g/cm^2 acrylic of that thickness, at its mean pv of 220 MeV.
    angle = 14.1 / 220 * np.sqrt(41.2 / 405) * (1 + np.log10(41.2 / 405) / 9)
    added_mm2 = angle**2 * ((315 + 17) ** 2 - (15 + 17) ** 2)
    assert np.sqrt(sigma_mm(far, 5) ** 2 - sigma_mm(near, 5) ** 2) == pytest.approx(
        np.sqrt(added_mm2), rel=0.1
    )


def test_a_range_shifter_of_unstated_thickness_is_taken_from_the_beam_model_or_refused():
    plan = shifted(spot_plan(130), np.nan, 200)
    with refused("thickness of the range shifter 'RS'"):
        monte_carlo(plan)
    with refused("only Monte Carlo"):
        dose_of(plan, WATER)
    site = Site(replace(GENERIC_BEAM_MODEL, range_shifters_mm={"RS": 30}))
    assert range_mm(monte_carlo(plan, site=site)) == pytest.approx(122.8 - 30, abs=1)


def test_the_stated_uncertainty_is_the_scatter_between_seeds():
    first, second = (
        monte_carlo(spot_plan(100, LATTICE_MM), uncertainty_percent=2, seed=seed) for seed in (1, 2)
    )
    mean = blur(first.values + second.values, 1) / 2
    high = mean > 0.5 * mean.max()
    scatter_percent = 100 * np.sqrt(np.mean(((first.values - second.values)[high] / mean[high]) ** 2) / 2)
    assert (scatter_percent, first.noise_percent) == pytest.approx((2, 2), rel=0.1)


def test_a_seed_gives_the_same_dose_at_any_thread_count():
    threads = numba.get_num_threads()
    if threads == 1:
        pytest.skip("one thread")
    many = monte_carlo(spot_plan(100, LATTICE_MM), uncertainty_percent=3)
    numba.set_num_threads(1)
    try:
        assert np.array_equal(
            monte_carlo(spot_plan(100, LATTICE_MM), uncertainty_percent=3).values, many.values
        )
    finally:
        numba.set_num_threads(threads)


def test_doses_on_similar_cts_share_most_of_their_noise_even_in_separate_runs():
    texture_hu = 15 * np.random.default_rng(0).standard_normal(WATER.grid.shape) * (WATER.values == 0)
    first, second = (
        monte_carlo(spot_plan(100, LATTICE_MM), ct, uncertainty_percent=3).values
        for ct in (WATER, WATER.with_values(WATER.values + texture_hu))
    )
    unrelated = monte_carlo(spot_plan(100, LATTICE_MM), uncertainty_percent=3, seed=1).values
    plateau = np.s_[40:50, 10:30, 40:50]
    assert np.std((second - first)[plateau]) < 0.3 * np.std((unrelated - first)[plateau])


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("hotter", [1.02, 1.04])
def test_noise_neither_flatters_nor_spoils_gamma(shared, hotter):
    grid = Grid.centred((40, 40, 40), 2)
    true = Dose(2 * blur(ball(grid, 34), 1.5), grid)
    noisy_gy = true.values * (1 + 0.01 * np.random.default_rng(0).standard_normal(grid.shape, np.float32))
    noisy = Dose(noisy_gy, grid, noise_percent=1)

    def passed(reference, evaluated):
        return pass_percent(
            gamma_index(reference, evaluated.with_values(hotter * evaluated.values), GammaCriterion())
        )

    assert passed(noisy if shared else true, noisy) == pytest.approx(passed(true, true), abs=1.5)
    assert passed(true, Dose(noisy_gy, grid)) > min(passed(true, true) + 10, 99)  # if the noise went unstated


def test_a_ct_of_nothing_but_the_patient_and_a_spot_that_misses_it_are_handled():
    grid = Grid.centred((20, 30, 20), 2)
    dose = monte_carlo(spot_plan(70, [(0, 0), (300, 0)]), Volume(np.zeros(grid.shape), grid), physical=True)
    assert dose.values.sum() * grid.voxel_cc / 1000 == pytest.approx(1e9 * 70 * 1.602e-13, rel=0.04)
