"""Image likeness, radiography, NTCP, goals and the protocol."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from protonverify.core.grid import Grid
from protonverify.core.sampling import blur
from protonverify.core.structures import Structures
from protonverify.core.volume import Volume
from protonverify.dose import radiography
from protonverify.dose.calibration import Calibration
from protonverify.dose.machine import GENERIC_BEAM_MODEL
from protonverify.dose.paths import crossing_percent
from protonverify.io.protocol import TEMPLATE, read_protocol
from protonverify.metrics.dvh import DoseVolumeHistogram
from protonverify.metrics.goals import Goal
from protonverify.metrics.images import ImagePair
from protonverify.workflows.assessment import Assessor, Roles
from protonverify.workflows.reference import doubtful_regions
from support import ball, filled, refused, spot_plan, water_cube

LINEAR = Calibration((-1000, 1000), (0, 2))
WATER = water_cube(100)
EVERYWHERE = WATER.with_values(np.ones(WATER.grid.shape, bool))


def test_ssim_and_psnr_agree_with_scikit_image():
    rng = np.random.default_rng(0)
    true = WATER.values + 4000 * blur(rng.normal(size=WATER.grid.shape), 2)
    noisy = (blur(true, 0.8) + rng.normal(10, 40, true.shape)).astype(np.float32)
    found = ImagePair.of(WATER.with_values(true), WATER.with_values(noisy), EVERYWHERE).similarity()
    both = np.array([true, noisy], float)
    assert found["ssim"] == pytest.approx(structural_similarity(*both, data_range=np.ptp(both)), abs=1e-4)
    assert found["psnr_db"] == pytest.approx(peak_signal_noise_ratio(*both, data_range=both.max()), abs=1e-3)
    assert found["ssim"] < 0.95


def test_dice_and_the_spectrum_count_tissues_inside_the_body():
    true, found = WATER.values.copy(), WATER.values + 5
    true[20:30, 20:30, 20:30], found[20:30, 20:30, 25:35] = 450, 450
    true[40:44, 20:30, 20:30], found[40:44, 20:30, 20:30] = -790, -720
    pair = ImagePair.of(WATER.with_values(true), WATER.with_values(found), EVERYWHERE)
    overlaps, spectrum = pair.by_tissue()
    assert overlaps == {"air_dice": 1, "bone_dice": 0.5}
    assert np.flatnonzero(~np.isnan(spectrum)).tolist() == [10, 50, 72]
    assert spectrum[[10, 72]] == pytest.approx([70, 445 / 2])


@pytest.mark.parametrize("stopping_power", [1.63, 0.26])
def test_a_10_mm_slab_shifts_the_range_by_its_water_equivalent(stopping_power):
    slab = filled(WATER.grid, lambda x, y, z: (y > 0) & (y < 10) & (x > 0)) * (WATER.values == 0)
    with_slab = WATER.with_values(WATER.values + 1000 * (stopping_power - 1) * slab)
    found = radiography.radiograph(WATER, with_slab, EVERYWHERE, LINEAR)
    k, _, i = np.rint(found.error_mm.grid.to_index([(25, 0, 0), (-25, 0, 0)])).astype(int).T[::-1]
    assert found.evaluated_mm.values[k, 0, i] == pytest.approx([90 + 10 * stopping_power, 100], abs=0.01)
    assert found.error_mm.values[k, 0, i] == pytest.approx([10 * (1 - stopping_power), 0], abs=0.02)
    assert found.metrics["all"]["probes"] == pytest.approx(100 * 50, rel=0.03)
    assert "lung" not in found.metrics


def test_probes_are_told_apart_by_lung_and_left_out_where_unseen_or_stopped():
    lung = filled(WATER.grid, lambda x, y, z: (abs(x + 20) < 20) & (abs(y) < 20) & (abs(z) < 40))
    metal = filled(WATER.grid, lambda x, y, z: x > 40) * (WATER.values == 0)
    true = WATER.with_values(WATER.values - 750 * lung + 2000 * metal)
    seen = WATER.with_values(filled(WATER.grid, lambda x, y, z: (abs(z) < 20) | (y > 0)) > 0)
    calibration = Calibration((-1000, 2000), (0, 3))
    found = radiography.radiograph(true, true.with_values(true.values + 50 * lung), seen, calibration).metrics
    assert (found["lung"]["probes"], found["non_lung"]["probes"]) == (40 * 14, pytest.approx(50 * 14, abs=30))
    assert found["stopped_percent"] == pytest.approx(10, abs=2)
    assert found["lung"]["mean_mm"] == pytest.approx(-2, abs=0.2)
    assert found["non_lung"]["mean_absolute_mm"] < 0.2


def test_the_shift_is_that_of_least_squares_also_for_a_split_peak():
    rng = np.random.default_rng(1)
    thickness_mm = 150 + 12 * (np.indices((3, 14))[1] > 6).astype(np.float32)
    curves = [
        radiography.depth_doses(one)[1] for one in (thickness_mm, thickness_mm + rng.normal(3, 2, (3, 14)))
    ]
    depths_mm = np.arange(curves[0].shape[1])
    chamber = depths_mm[radiography.SEARCH_MM : -radiography.SEARCH_MM]
    for first, second, found_mm in zip(*curves, radiography.best_shifts_mm(*curves), strict=True):

        def cost(shift_mm, first=first, second=second):
            return np.sum((np.interp(chamber + shift_mm, depths_mm, second) - first[chamber]) ** 2)

        assert found_mm == pytest.approx(minimize_scalar(cost, bounds=(-8, 2)).x, abs=0.1)


def test_a_beam_crosses_only_what_lies_before_its_end():
    beam = spot_plan(80, [(-30, 0), (0, 0), (30, 0), (30, 30)]).beams[0]  # 52 mm deep, from the front
    seen = WATER.with_values(filled(WATER.grid, lambda x, y, z: (y < 30) & (x > -25)) > 0)
    planning = WATER.with_values(WATER.values + 3000 * ball(WATER.grid, 3, (36, -20, 30)))
    regions = doubtful_regions(WATER, seen, planning)
    found = [
        crossing_percent(beam, LINEAR.stopping_power(WATER), one, GENERIC_BEAM_MODEL)
        for one in regions.values()
    ]
    assert found == [25, 25]


def uniform(dose_gy):
    return DoseVolumeHistogram(np.full(10, dose_gy), 1, False)


def test_ntcp_agrees_with_hand_calculation():
    models = read_protocol().models
    factors = {name: 0 for model in models.values() for name in model.factors}
    factors |= dict.fromkeys(("former_smoker", "lung_comorbidity", "concurrent_chemotherapy", "female"), 1)
    oesophagus = DoseVolumeHistogram(np.array([0.0, 50]), 1, False)
    histograms = {"lungs": uniform(15), "oesophagus": oesophagus, "heart": uniform(9), "gtv": uniform(60)}
    found = [model.percent(histograms, {"gtv": 64}, factors, 20) for model in models.values()]
    odds = [
        math.exp(4 * 1.19 * (15 / 34.4 - 1)) * 0.69 * 2.27,
        math.exp(-6.418 + 0.117 * (50 * 12.5 / 12) / 2 + 2.645 + 1.204),
        math.exp(-1.3409 + 0.059 * 8 + 0.2635 * 3),
    ]
    assert found == pytest.approx([100 * one / (1 + one) for one in odds], abs=0.01)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Spinal cord D0.03cc <= 45 Gy", 59.91),
        ("CTV 1 d98% > 57gy", 1.2),
        ("CTV D50 ≥ 57 Gy", 30),
        ("Heart Dmean < 10 Gy", 30),
        ("Lungs V20Gy <= 35 %", 66.7),
        ("Lungs V22,5 <= 3,5 cc", 12.5),
    ],
)
def test_goals_are_read_as_they_are_prescribed(text, value):
    ramp = DoseVolumeHistogram(np.linspace(0, 60, 20_000), 0.001, False)
    assert Goal.parse(text).value(ramp) == pytest.approx(value, abs=0.05)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format_version = 2", "later ProtonVerify"),
        ("[roles]\nesophagus = 'E'", "no role 'esophagus'"),
        ("[tolerances]\ngamma = 90", "no setting 'gamma'"),
        ("[tolerances]\ngamma_pass_percent = '90'", "expected a number"),
        ("[tolerances]\norgan_mean_gy = nan", "expected a number"),
        ("[factors]\nfemale = 'no'", "expected true, false or a number"),
        ("[factors]\nsmoker = true", "no factor 'smoker'"),
        ("[delivery]\npaintings = 0", "paintings is 0"),
        ("goals = ['CTV D98% >= 95 %']", "cannot be read"),
        ("[roles]\ngoals = ['Cord mean < 4 Gy']", "no role 'goals'"),
        ("[models.Mine]\nintercept = 1", "has no source"),
        ("[roles", "Expected ']'"),
    ],
)
def test_a_faulty_protocol_is_refused(tmp_path, text, cause):
    (tmp_path / "protocol.toml").write_text(text)
    with refused(cause):
        read_protocol(tmp_path / "protocol.toml")


def test_the_templates_examples_are_valid_and_its_models_can_be_replaced(tmp_path):
    examples = re.sub(r'(?m)^( *)# (\w+ = |")', r"\1\2", TEMPLATE.read_text().replace("# NTCP =", "#"))
    (tmp_path / "all.toml").write_text(examples, "utf-8-sig")
    protocol = read_protocol(tmp_path / "all.toml")
    assert (len(protocol.goals), len(protocol.roles)) == (4, 5)
    assert not any(model.missing(protocol.roles, protocol.factors) for model in protocol.models.values())
    term = "{ role = 'heart', quantity = 'mean_gy', function = 'ln', coefficient = 2 }"
    (tmp_path / "own.toml").write_text(f"[models.Own]\nsource = 'a test'\nintercept = 0\nterms = [{term}]")
    (model,) = read_protocol(tmp_path / "own.toml").models.values()
    assert model.percent({"heart": uniform(3)}, {}, {}, 1) == pytest.approx(90)


GRID = Grid.centred((20, 20, 40), 2)
BALLS = {"L": (14, (20, 0, 0)), "R": (14, (-20, 0, 0)), "GTV": (6, (20, 0, 0))}
STRUCTURES = Structures({name: Volume(ball(GRID, *one), GRID) for name, one in BALLS.items()})


def test_roles_join_the_lungs_without_the_gtv_and_guess_nothing():
    protocol = replace(read_protocol(), roles={"lungs": ["l", "R"], "gtv": ["GTV"]})
    roles = Roles.of(protocol, STRUCTURES)
    lungs = roles.added_to(STRUCTURES, GRID).masks["L + R minus GTV"]
    assert lungs.values.sum() == 2 * ball(GRID, *BALLS["L"]).sum() - ball(GRID, *BALLS["GTV"]).sum()
    with refused("No single structure is named 'Heart'"):
        Roles.of(replace(protocol, roles={"heart": ["Heart"]}), STRUCTURES)
    with refused("role heart and another"):
        Roles.of(replace(protocol, roles={"heart": ["L"], "target": ["L"]}), STRUCTURES)


@pytest.mark.parametrize(("validating", "passed"), [(False, True), (True, False)])
def test_less_organ_dose_fails_only_a_validation_and_an_unknown_dose_always(validating, passed):
    protocol = replace(read_protocol(), roles={"heart": ["L"]}, goals=(Goal.parse("R mean < 50 Gy"),))
    assessor = Assessor.of(protocol, STRUCTURES, GRID, 30, validating)
    entries, checks = assessor.course({"L": [uniform(9), uniform(5)], "R": [uniform(1), uniform(np.nan)]})
    assert [(one["value"], one["passed"]) for one in checks] == [(-4, passed), (None, False)]
    assert entries["ntcp_percent"]["Two-year mortality"]["missing"] == ["gtv"]
