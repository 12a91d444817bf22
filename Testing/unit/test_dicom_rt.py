from dataclasses import replace

import numpy as np
import pydicom
import pytest

from protonverify.core.plan import Plan
from protonverify.core.sampling import sample_points
from protonverify.core.structures import centroid_mm
from protonverify.io.rtplan import read_plan
from protonverify.io.rtplan_writer import write_plan
from protonverify.io.volumes import read_structures
from support import PATIENT, circle, dose_of, outlined, real_data, refused, spot_plan, water_cube


def two_beam_plan():
    first = spot_plan(100, [(0, 0), (5, -6), (-7.5, 8)], 90).beams[0]
    first = replace(first, energy_mev=np.array([150.25, 150.25, 120]), meterset=np.array([1.5, 2.5, 0.25]))
    second = replace(first, name="Böse", gantry_deg=270.0, couch_deg=10.0, isocentre_mm=(1.5, -2.0, 300.25))
    return Plan((first, second), "PV-GENERIC", fractions=30, patient=PATIENT)


def test_a_plan_reads_back_as_written(tmp_path):
    plan = two_beam_plan()
    write_plan(tmp_path / "plan.dcm", plan)
    found = read_plan(tmp_path / "plan.dcm")
    assert (found.machine, found.fractions, found.meterset_unit, found.patient) == (
        "PV-GENERIC",
        30,
        "MU",
        PATIENT,
    )
    for beam, expected in zip(found.beams, plan.beams, strict=True):
        for name, value in vars(replace(expected, number=beam.number)).items():
            assert getattr(beam, name) == pytest.approx(value)


@pytest.mark.parametrize(
    ("element", "value", "cause"),
    [
        ("RadiationType", "ION", "only protons"),
        ("ScanMode", "NONE", "passive scattering"),
        ("NumberOfBlocks", 1, "aperture"),
        ("NumberOfRangeShifters", 1, "no stated distance"),
        ("NumberOfRangeModulators", 1, "range modulator"),
        ("ModulatedScanModeType", "LINEAR", "line scanning"),
        ("FinalCumulativeMetersetWeight", 9, "do not add up"),
        ("TreatmentMachineName", "Other", "2 machines"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(tmp_path, element, value, cause):
    path = tmp_path / "plan.dcm"
    write_plan(path, two_beam_plan())
    dataset = pydicom.dcmread(path)
    setattr(dataset.IonBeamSequence[1], element, value)
    dataset.save_as(path)
    with refused(cause):
        dose_of(replace(plan := read_plan(path), beams=plan.beams[1:]), water_cube(20))


@pytest.mark.parametrize(
    "name",
    [
        *(f"{one}/plan.dcm" for one in ("raystation-opposed", "raystation-sobp", "eclipse-head")),
        *(
            f"{one}.dcm"
            for one in ("eclipse-160mev", "eclipse-qa", "particle-number-units", "raystation-range-shifter")
        ),
    ],
)
def test_a_planning_systems_plan_keeps_its_meterset(name):
    path = real_data(f"ion-plans/{name}")
    stated = pydicom.dcmread(path, force=True).FractionGroupSequence[0].ReferencedBeamSequence
    assert [beam.meterset.sum() for beam in read_plan(path).beams] == pytest.approx(
        [float(beam.BeamMeterset) for beam in stated]
    )


@pytest.mark.parametrize("keyhole", [False, True])
def test_a_tube_has_its_analytic_volume(tmp_path, keyhole):
    polygons = []
    for z_mm in 100 + 2.5 * np.arange(8):
        outer, inner = circle(30, z_mm), circle(12, z_mm)
        polygons += [np.vstack([outer, outer[:1], inner[:1], inner[::-1]])] if keyhole else [outer, inner]
    tube = outlined(tmp_path, polygons)
    assert tube.values.sum() * tube.grid.voxel_cc == pytest.approx(np.pi * (9 - 1.44) * 2, rel=0.01)
    assert centroid_mm(tube) == pytest.approx((20, -30, 108.75), abs=0.05)


def test_a_gap_between_two_parts_stays_empty(tmp_path):
    parts = outlined(tmp_path, [circle(10, z_mm) for z_mm in (0, 3, 6, 21, 24)])
    along_axis = sample_points(parts, np.array([(20.0, -30, z_mm) for z_mm in (0, 6, 9, 18, 21, 27)]), 0)
    assert along_axis == pytest.approx([1, 1, 0, 0, 1, 0], abs=0.01)


def test_contours_that_are_not_axial_are_refused(tmp_path):
    with refused("not axial"):
        outlined(tmp_path, [circle(10, 0)[:, ::-1]])


def test_a_plan_is_not_taken_for_structures(tmp_path):
    write_plan(tmp_path / "plan.dcm", two_beam_plan())
    with refused("is RTPLAN; expected DICOM RTSTRUCT"):
        read_structures(tmp_path / "plan.dcm")
