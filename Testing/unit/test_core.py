from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from protonverify.core.grid import Grid
from protonverify.core.operators import conjugate_gradient_steps
from protonverify.core.patient import Patient, same_patient
from protonverify.core.progress import listening, track
from protonverify.core.sampling import blur, resample, resample_averaging, sample_points
from protonverify.core.structures import UNNAMED, Structures, body_mask, centroid_mm, lung_mask
from protonverify.core.volume import DoseKind, PhaseSeries, Volume, cyclic_neighbours
from support import PATIENT, as_itk, ball, refused, spot_plan


def oblique_grid(shape, spacing_mm, seed):
    return Grid.centred(shape, spacing_mm, (5, -7, 11), Rotation.random(rng=seed).as_matrix())


def noise(grid, seed=0):
    return Volume(np.random.default_rng(seed).random(grid.shape, np.float32), grid)


def test_voxels_lie_where_itk_puts_them():
    volume = noise(oblique_grid((5, 6, 7), (1, 2, 3), 0))
    expected_mm = as_itk(volume).TransformIndexToPhysicalPoint((6, 2, 3))
    assert volume.grid.to_patient((6, 2, 3)) == pytest.approx(expected_mm)
    assert volume.grid.to_index(expected_mm) == pytest.approx((6, 2, 3))
    assert [part[3, 2, 6] for part in volume.grid.coordinates_mm()] == pytest.approx(expected_mm, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (((2000, 2000, 2000), 1, 0), "over the limit"),
        (((2, 2, 2), (1, 0, 1), 0), "not a valid geometry"),
        (((2, 2, 2), 1, np.nan), "not a valid geometry"),
        (((2, 2, 2), 1, 0, [(1, 0, 0), (0, 1, 0), (0, 0.2, 0.98)]), "right angles"),
    ],
)
def test_impossible_grids_are_refused(arguments, cause):
    with refused(cause):
        Grid.create(*arguments)


@pytest.mark.parametrize("turned", [False, True])
def test_resampling_equals_itks(turned):
    source = noise(oblique_grid((20, 22, 24), (1.5, 1, 2), 1))
    grid = oblique_grid((31, 29, 33), (1.1, 1.3, 0.9), 2 if turned else 1)
    expected = sitk.Resample(as_itk(source), as_itk(noise(grid)), defaultPixelValue=-5)
    difference = np.abs(resample(source, grid, -5).values - sitk.GetArrayFromImage(expected))
    assert np.quantile(difference, 0.999) < 1e-4  # the rest lie on the very border


def test_points_are_interpolated_as_scipy_does():
    volume = noise(oblique_grid((8, 9, 10), 2, 3))
    ijk = np.random.default_rng(0).uniform(0, 7, (50, 3))
    expected = ndimage.map_coordinates(volume.values, ijk.T[::-1], order=1)
    assert sample_points(volume, volume.grid.to_patient(ijk), 0) == pytest.approx(expected, abs=1e-5)


def test_blur_equals_scipys():
    values = noise(Grid.centred((15, 18, 37), 1)).values
    expected = ndimage.gaussian_filter(values, (1, 2, 3), mode="nearest", truncate=3)
    assert blur(values, (1, 2, 3)) == pytest.approx(expected, abs=1e-5)


def test_coarser_voxels_average_the_detail_that_they_cover():
    fine = noise(Grid.centred((48,) * 3, 1))
    coarse = resample_averaging(fine, fine.grid.with_spacing(6), None)
    assert coarse.values.std() < 0.1 * fine.values.std()
    assert coarse.values.mean() == pytest.approx(0.5, abs=0.005)


def test_conjugate_gradients_reach_the_least_squares_solution():
    rng = np.random.default_rng(0)
    matrix, measured = rng.normal(size=(12, 5)), rng.normal(size=12)

    class Operator:
        forward, adjoint = staticmethod(matrix.__matmul__), staticmethod(matrix.T.__matmul__)

    x = np.zeros(5)
    steps = conjugate_gradient_steps(Operator(), x, measured.copy())
    left = [next(steps) for _ in range(5)]
    solution, (least,), *_ = np.linalg.lstsq(matrix, measured)
    assert x == pytest.approx(solution)
    assert left[-1] == pytest.approx(least)


@pytest.mark.parametrize(
    ("position", "gantry_deg", "couch_deg", "heading"),
    [
        ("HFS", 0, 0, (0, 1, 0)),  # from the front
        ("HFS", 90, 0, (-1, 0, 0)),  # from the patient's left
        ("HFS", 90, 90, (0, 0, 1)),  # from the feet
        ("HFS", 90, 270, (0, 0, -1)),  # a vertex field
        ("FFS", 90, 0, (1, 0, 0)),
        ("HFP", 0, 0, (0, -1, 0)),
        ("HFP", 90, 0, (1, 0, 0)),
        ("FFP", 90, 0, (-1, 0, 0)),
        ("HFDL", 0, 0, (1, 0, 0)),  # lying on the left side, so the right is on top
        ("FFDR", 0, 0, (-1, 0, 0)),
    ],
)
def test_beams_head_as_iec_61217_says(position, gantry_deg, couch_deg, heading):
    beam = spot_plan(100, gantry_deg=gantry_deg, couch_deg=couch_deg, patient_position=position).beams[0]
    assert beam.axes[2] == pytest.approx(heading, abs=1e-12)


def test_inputs_without_identity_adopt_the_others():
    assert same_patient({"CT": Patient(), "plan": PATIENT}) == PATIENT


@pytest.mark.parametrize(
    ("change", "cause"), [({"id": "2"}, "different patients"), ({"frame_of_reference_uid": "9"}, "frames")]
)
def test_inputs_that_do_not_belong_together_are_refused(change, cause):
    with refused(f"CT and the plan .*{cause}"):
        same_patient({"CT": PATIENT, "plan": replace(PATIENT, **change)})


def test_a_plan_belongs_to_the_structure_set_that_it_cites_whatever_its_id():
    structures = replace(PATIENT, structure_set_uid="1.5")
    assert same_patient({"structures": structures, "plan": replace(structures, id="QA")}).id == PATIENT.id
    with refused("different patients"):
        same_patient(
            {"structures": structures, "plan": replace(structures, id="QA", structure_set_uid="1.6")}
        )


def test_a_patient_prints_without_name_or_id():
    assert PATIENT.name not in repr(PATIENT)
    assert PATIENT.id not in repr(PATIENT)


def test_unlike_doses_are_refused_and_unstated_ones_are_not():
    DoseKind("rbe", "course").require_like(DoseKind(None, "course", "gy"))
    with refused("unlike"):
        DoseKind("rbe").require_like(DoseKind("physical"))


def test_structures_are_found_in_any_case_unless_that_is_ambiguous():
    grid = Grid.centred((10,) * 3, 1)
    first, second = Volume(ball(grid, 3), grid), Volume(ball(grid, 2, (1, 0, 0)), grid)
    structures = Structures(
        {"CTV": first, "ctv": second, "Heart": second, "none": Volume(ball(grid, 0), grid)}
    )
    assert structures.find("ctv") is structures.find(" HEART") is second
    assert Structures({UNNAMED: first}).find("anything") is first
    assert centroid_mm(second) == pytest.approx((1, 0, 0))
    with refused("Choose from: CTV, ctv, Heart"):
        structures.find("Ctv")
    with refused("empty"):
        structures.find("none")


def test_the_body_holds_its_lungs_and_leaves_out_the_couch():
    grid = Grid.centred((30, 50, 50), 2)
    body, lung = ball(grid, 28), ball(grid, 10, (10, 0, 0))
    hu = np.where(body & ~lung, 0, -1000)
    hu[:, -2] = 200
    assert np.array_equal(body_mask(hu), body)
    assert np.array_equal(lung_mask(hu), lung)


def test_phases_wrap_around_the_cycle():
    volume = noise(Grid.centred((2,) * 3, 1))
    series = PhaseSeries.evenly_spaced([volume] * 6)
    assert series.names == ["phase_00", "phase_17", "phase_33", "phase_50", "phase_67", "phase_83"]
    assert series.nearest_index(0.95) == 0
    before, after, weight = cyclic_neighbours(np.array([0.1, 0.5]), np.array([0.2, 0.95]))
    assert (list(before), list(after), list(weight)) == ([0, 1], [1, 0], pytest.approx([0.25, 0.75]))
    with refused("different grids"):
        PhaseSeries.evenly_spaced([volume, volume.shifted(np.ones(3))])


def test_a_stage_ends_even_when_its_loop_is_left_early():
    heard = []
    with listening(lambda *event: heard.append(event)):
        for item in track("Counting", range(5)):
            if item == 1:
                break
    assert heard == [("Counting", 0, 5), ("Counting", 1, 5), ("Counting", 5, 5)]
