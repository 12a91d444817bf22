import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pydicom
import pytest

from protonverify.core.volume import PhaseSeries
from protonverify.io.rtplan import read_plan
from protonverify.io.rtplan_writer import write_plan
from protonverify.io.volumes import read_ct, read_dose, read_series, write_series
from protonverify.workflows.export import export_dicom
from support import PATIENT, command, refused, spot_plan, water_cube

WITH_DETAILS = replace(
    PATIENT, structure_set_uid="1.2.5", details=(("PatientBirthDate", "19500101"), ("PatientSex", "F"))
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, ct, plan = tmp_path_factory.mktemp("export"), water_cube(60, 3), spot_plan(70)
    write_series(folder / "sct", PhaseSeries.evenly_spaced([ct, ct.with_values(ct.values + 30)]))
    write_plan(folder / "plan.dcm", replace(plan, beams=plan.beams * 2, fractions=3, patient=WITH_DETAILS))
    given = (
        "dose",
        "--ct",
        folder / "sct/average.nrrd",
        "--plan",
        folder / "plan.dcm",
        "--uncertainty-percent",
        5,
    )
    command(*given, "--out", folder / "dose.nrrd")
    command(*given, "--beam", 2, "--out", folder / "beam.dcm")
    command(*given, "--per-fraction", "--physical", "--out", folder / "fraction.dcm")
    results = ("--ct", folder / "sct", "--dose", folder / "dose.nrrd")
    command("export", "--plan", folder / "plan.dcm", *results, "--out", folder / "dicom")
    return folder


def test_what_is_exported_reads_back_equal(folder):
    for name, ct in read_series(folder / "sct").with_average().items():
        found = read_ct(folder / "dicom" / name)
        assert found.grid.matches(ct.grid)
        assert np.array_equal(found.values, ct.values)
    dose, found = read_dose(folder / "dose.nrrd"), read_dose(folder / "dicom/dose_1.dcm")
    assert (found.kind, found.noise_percent) == (dose.kind, dose.noise_percent)
    assert np.abs(found.values - dose.values).max() < 1e-5 * dose.values.max()


def test_it_is_new_and_derived_and_filed_with_the_plan(folder):
    files = [pydicom.dcmread(path) for path in (folder / "dicom").rglob("*.dcm")]
    assert len({one.SOPInstanceUID for one in files}) == len(files) == 3 * 30 + 1
    assert len({one.SeriesInstanceUID for one in files}) == 4
    assert {
        (one.PatientID, one.PatientBirthDate, one.StudyInstanceUID, one.FrameOfReferenceUID, one.ImageType[0])
        for one in files
    } == {("ID-1", "19500101", "1.2.3", "1.2.3.4", "DERIVED")}
    cited = pydicom.dcmread(folder / "beam.dcm").ReferencedRTPlanSequence[0]
    assert cited.ReferencedSOPInstanceUID == read_plan(folder / "plan.dcm").uid
    assert cited.ReferencedFractionGroupSequence[0].ReferencedBeamSequence[0].ReferencedBeamNumber == 2


@pytest.mark.parametrize("name", ["part.nrrd", "part.nii.gz", "part.dcm"])
@pytest.mark.parametrize("turned", [False, True])
def test_a_part_of_the_plan_or_a_turned_one_is_never_exported_as_the_plans_dose(
    folder, tmp_path, name, turned
):
    given = ("--plan", folder / "plan.dcm")
    change = ("--gantry", "0,90") if turned else ("--beam", 2)
    command(
        "dose",
        "--ct",
        folder / "sct/average.nrrd",
        *given,
        "--engine",
        "pencil",
        *change,
        "--out",
        tmp_path / name,
    )
    command("export", *given, "--dose", tmp_path / name, "--out", tmp_path / "dicom")
    exported = pydicom.dcmread(tmp_path / "dicom/dose_1.dcm")
    cites_plan = exported.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID == read_plan(given[1]).uid
    assert (exported.DoseSummationType, cites_plan) == (("PLAN", False) if turned else ("BEAM", True))
    assert ("beams altered" in exported.DoseComment) == turned


def test_a_dose_is_not_exported_with_another_plan(folder, tmp_path):
    with refused("another plan"):
        export_dicom(
            tmp_path,
            replace(read_plan(folder / "plan.dcm"), uid="1.2.9"),
            None,
            {"dose": read_dose(folder / "dose.nrrd")},
        )


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dciodvfy, of dicom3tools, is not installed")
@pytest.mark.parametrize(
    "name", ["dicom/phase_50/CT0007.dcm", "dicom/dose_1.dcm", "beam.dcm", "fraction.dcm", "plan.dcm"]
)
def test_dciodvfy_finds_no_error(folder, name):
    checked = subprocess.run(["dciodvfy", folder / name], capture_output=True, text=True)
    assert [line for line in checked.stderr.splitlines() if line.startswith("Error")] == []
    assert checked.returncode == 0
