from dataclasses import replace

import numpy as np
import pydicom
import pytest
from pydicom.uid import RTStructureSetStorage

from protonverify.core.plan import Plan
from protonverify.core.sampling import sample_points
from protonverify.core.structures import centroid_mm
from protonverify.io import dicom
from protonverify.io.rtplan import read_plan, write_plan
from protonverify.io.volumes import read_structures
from support import PATIENT, real_data, refused, spot_plan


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
        for name, value in vars(expected).items():
            assert getattr(beam, name) == pytest.approx(value)


@pytest.mark.parametrize(
    ("element", "value", "cause"),
    [
        ("RadiationType", "ION", "radiation of type ION"),
        ("ScanMode", "NONE", "passive scattering"),
        ("NumberOfBlocks", 1, "aperture"),
        ("NumberOfRangeShifters", 1, "range shifter"),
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
        read_plan(path)


@pytest.mark.parametrize("name", ["raystation-opposed/plan.dcm", "eclipse-160mev.dcm"])
def test_a_planning_systems_plan_keeps_its_meterset(name):
    path = real_data(f"ion-plans/{name}")
    stated = pydicom.dcmread(path, force=True).FractionGroupSequence[0].ReferencedBeamSequence
    assert [beam.meterset.sum() for beam in read_plan(path).beams] == pytest.approx(
        [float(beam.BeamMeterset) for beam in stated]
    )


def circle(radius_mm, z_mm, centre_mm=(20, -30)):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    x, y = centre_mm[0] + radius_mm * np.cos(angles), centre_mm[1] + radius_mm * np.sin(angles)
    return np.column_stack([x, y, np.full(90, z_mm)])


def outlined(folder, polygons):
    dataset = dicom.new_object(RTStructureSetStorage, "RTSTRUCT", PATIENT)
    frame = PATIENT.frame_of_reference_uid
    dataset.StructureSetROISequence = [
        dicom.item(ROINumber=7, ROIName="Ring", ReferencedFrameOfReferenceUID=frame)
    ]
    contours = [
        dicom.item(ContourGeometricType="CLOSED_PLANAR", ContourData=list(map(dicom.decimal, one.ravel())))
        for one in polygons
    ]
    dataset.ROIContourSequence = [dicom.item(ReferencedROINumber=7, ContourSequence=contours)]
    dataset.save_as(folder / "rs.dcm", enforce_file_format=True)
    return read_structures(folder / "rs.dcm").find("ring")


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
