"""The Logic classes with no widget, on small inputs."""

import importlib.metadata
import re
import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import SimpleITK as sitk
import slicer
from scene_support import linear_transform, loaded_by_slicer, node_ids, spline_transform, wait_until
from scipy.spatial.transform import Rotation

from ProtonAcousticDose import ProtonAcousticDoseLogic
from protonverify.core.grid import Grid
from protonverify.core.structures import Material, Structures, centroid_mm
from protonverify.core.volume import DoseKind, Volume
from protonverify.io.rtplan_writer import write_plan
from protonverify.io.transforms import read_field, read_motion
from protonverify.io.volumes import read_dose, read_series, read_structures, write_volume
from protonverify.peers import process
from protonverify_slicer import dependencies
from protonverify_slicer.scene import new_study
from protonverify_slicer.segmentations import add_segmentation, export_structures
from protonverify_slicer.series import add_browser, add_sequence, export_series
from protonverify_slicer.transforms import export_alignment, export_motion
from protonverify_slicer.volumes import add_volume, volume_of
from support import PATIENT, as_itk, ball, command, gaussian_dose, real_data, refused, spot_plan, water_cube
from SyntheticCT4D import SyntheticCT4DLogic

TURN = Rotation.from_euler("zx", (20, -10), degrees=True).as_matrix()
OFFSET_MM = np.array([4.0, -3, 6])


def bony_cube():
    ct = water_cube(100)
    return ct.with_values(ct.values + 900 * ball(ct.grid, 12, (10, -25, 8)))


@pytest.fixture
def logic(tmp_path):
    """With a plan whose beams cross the bone."""
    write_plan(tmp_path / "plan.dcm", replace(spot_plan(90, [(0, 0), (12, 8), (-9, 15)]), patient=PATIENT))
    logic = ProtonAcousticDoseLogic()
    logic.parameters.dose_engine = "pencil"
    logic.import_file(tmp_path / "plan.dcm")
    return logic


@pytest.mark.parametrize("case", ["rotated", "flipped", "warped"])
def test_a_transformed_or_flipped_ct_gives_the_command_lines_dose(logic, tmp_path, case):
    stored = placed = as_itk(bony_cube())
    if case == "flipped":
        stored = placed = sitk.Flip(sitk.PermuteAxes(stored, (1, 2, 0)), (True, False, True))
    else:
        turn, placed = TURN if case == "rotated" else np.eye(3), sitk.Image(stored)
        placed.SetDirection(turn.ravel().tolist())
        placed.SetOrigin(turn @ stored.GetOrigin() + OFFSET_MM)
    sitk.WriteImage(stored, tmp_path / "stored.nrrd")
    sitk.WriteImage(placed, tmp_path / "placed.nrrd")
    command(
        "dose",
        "--ct",
        tmp_path / "placed.nrrd",
        "--plan",
        tmp_path / "plan.dcm",
        "--engine",
        "pencil",
        "--out",
        tmp_path / "dose.nrrd",
    )

    logic.parameters.ct = ct = loaded_by_slicer(tmp_path / "stored.nrrd")
    if case != "flipped":
        transform = linear_transform(TURN, OFFSET_MM) if case == "rotated" else spline_transform(OFFSET_MM)
        ct.SetAndObserveTransformNodeID(transform.GetID())
    logic.run("dose")
    assert np.array_equal(slicer.util.arrayFromVolume(ct), sitk.GetArrayFromImage(stored))
    write_volume(tmp_path / "logic.nrrd", volume_of(logic.parameters.dose, 0))
    compared = command("compare", "dose", tmp_path / "dose.nrrd", tmp_path / "logic.nrrd", "--gamma", "2,2")
    assert compared["gamma_pass_percent"] > 99
    if case != "warped":  # which Slicer has to resample
        assert (
            np.abs(
                volume_of(logic.parameters.dose, 0).values - read_dose(tmp_path / "dose.nrrd").values
            ).max()
            < 1e-4
        )


def test_segments_are_exported_where_their_transform_puts_them(tmp_path):
    grid = Grid.centred((30, 30, 30), 2)
    centres_mm = {"CTV 1/2": (10, 0, 4), "Rückenmark": (-12, 6, 0)}
    materials = {"CTV 1/2": Material("outline", 1.25), "Rückenmark": Material()}
    masks = {name: Volume(ball(grid, 7, centre), grid) for name, centre in centres_mm.items()}
    node = add_segmentation(
        Structures({**masks, "empty": Volume(ball(grid, 0), grid)}, materials=materials), "Structures"
    )
    node.GetSegmentation().CollapseBinaryLabelmaps()
    node.SetAndObserveTransformNodeID(linear_transform(TURN, OFFSET_MM).GetID())
    found = read_structures(export_structures(node, tmp_path / "masks"))
    assert found.materials == materials
    for name, centre_mm in centres_mm.items():
        assert centroid_mm(found.find(name)) == pytest.approx(TURN @ centre_mm + OFFSET_MM, abs=0.01)


def numbered_phases(count):
    return [water_cube(20).with_values(water_cube(20).values + n) for n in range(count)]


def test_a_list_of_volumes_is_ordered_by_the_phases_in_their_names(tmp_path):
    nodes = [
        add_volume(one, name)
        for one, name in zip(numbered_phases(3), ("3: 4D 70%", "CT phase_00", "T=30.0%"), strict=True)
    ]
    series = read_series(export_series(nodes, tmp_path / "named"))
    assert series.phases == (0, 0.3, 0.7)
    assert [volume.values.max() for volume in series.volumes] == [1, 2, 0]
    with refused("must state a phase"):
        export_series([*nodes, add_volume(water_cube(20), "Average")], tmp_path / "unnamed")


def test_a_sequence_is_placed_by_its_proxys_transform(tmp_path):
    proxy = add_sequence(
        dict(zip((0, 1 / 3, 2 / 3), numbered_phases(3), strict=True)), "CT", add_browser("CT")
    )
    proxy.SetAndObserveTransformNodeID(linear_transform(offset_mm=OFFSET_MM).GetID())
    series = read_series(export_series(proxy, tmp_path / "series"))
    assert [volume.values.max() for volume in series.volumes] == [0, 1, 2]
    assert series.grid.centre_mm == pytest.approx(OFFSET_MM)


def test_transforms_reach_the_command_as_fields_from_fixed_to_moving(tmp_path):
    planning = [add_sequence(dict(zip((0, 0.5), numbered_phases(2), strict=True)), "CT", add_browser("CT"))]
    grid, point_mm = water_cube(20).grid, np.array([5.0, -2, 3])
    path = export_alignment(linear_transform(TURN, OFFSET_MM), planning, tmp_path / "alignment")
    assert point_mm + read_field(path, grid).at(point_mm) == pytest.approx(
        TURN.T @ (point_mm - OFFSET_MM), abs=0.01
    )

    motion = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSequenceNode")
    for n, offset_mm in enumerate([(0, 0, 8), (0, 0, 0)]):
        motion.SetDataNodeAtValue(spline_transform(offset_mm), str(n))
    planning[0].SetAndObserveTransformNodeID(linear_transform(TURN).GetID())
    fields = read_motion(export_motion(motion, planning, tmp_path / "motion"), grid)
    assert fields[0].at(point_mm) == pytest.approx(TURN @ (0, 0, -8), abs=0.01)
    assert fields[0.5].at(point_mm) == pytest.approx((0, 0, 0), abs=0.01)


def test_a_clinics_plan_is_recalculated_without_a_ct_and_exported(tmp_path):
    folder, logic = real_data("ion-plans/raystation-sobp"), ProtonAcousticDoseLogic()
    model, calibration = (
        real_data(f"beam-models/{name}") for name in ("DCPT_beam_model__v2.csv", "HU_Density_Conversion.txt")
    )
    for path in (folder / "plan.dcm", folder / "structures.dcm"):
        logic.import_file(path)
    logic.parameters.uncertainty_percent = 10
    with refused("tick 'Generic beam model"):
        logic.run("dose")
    assert (logic.import_file(model), logic.import_file(calibration)) == (
        logic.parameters.beam_model,
        logic.parameters.calibration,
    )
    logic.run("dose")
    logic.export_dicom(tmp_path / "dicom")
    given = ("--plan", folder / "plan.dcm", "--structures", folder / "structures.dcm", "--beam-model", model)
    command("dose", *given, "--uncertainty-percent", 10, "--per-fraction", "--out", tmp_path / "dose.dcm")
    exported, expected = read_dose(tmp_path / "dicom/dose_1.dcm"), read_dose(tmp_path / "dose.dcm")
    assert exported.patient.id == expected.patient.id != ""
    assert exported.grid.matches(expected.grid)
    assert np.abs(exported.values - expected.values).mean() < 1e-3 * expected.values.mean()


def test_another_patients_plan_is_refused(logic):
    logic.parameters.ct = ct = add_volume(bony_cube(), "CT")
    hierarchy, study = slicer.mrmlScene.GetSubjectHierarchyNode(), new_study("Someone else")
    hierarchy.SetItemAttribute(hierarchy.GetItemParent(study), "DICOM.PatientID", "ID-2")
    hierarchy.CreateItem(study, ct)
    with refused("CT and the plan belong to different patients"):
        logic.run("dose")


def test_rtdose_is_imported_in_gray_and_an_unscaled_one_is_refused(logic, tmp_path):
    dose = replace(gaussian_dose(water_cube(40).grid), kind=DoseKind("rbe", "course", "gy"))
    write_volume(tmp_path / "dose.dcm", dose)
    assert slicer.util.arrayFromVolume(logic.import_file(tmp_path / "dose.dcm")) == pytest.approx(
        dose.values, abs=2e-5
    )
    counts = Volume((dose.values * 1e6).astype(np.uint32), dose.grid)
    logic.parameters.update(ct=add_volume(bony_cube(), "CT"), dose=add_volume(counts, "RTDOSE"))
    with refused("without its scale"):
        logic.run("simulate")


def test_a_real_structure_set_is_imported_and_aims_the_probe():
    path, logic = real_data("pelvis/test/pelvic-ref-003/rtstruct.dcm"), ProtonAcousticDoseLogic()
    logic.import_file(path)
    logic.parameters.target = "prostata"
    probe = logic.place_probe()
    aim_mm = (np.array(probe.GetCenterWorld()) + 70 * np.array(probe.GetNormalWorld())) * (-1, -1, 1)
    assert aim_mm == pytest.approx(centroid_mm(read_structures(path).find("prostata")), abs=0.5)


def test_a_file_that_cannot_be_imported_leaves_the_scene_as_it_was(logic, tmp_path):
    before = node_ids()
    for name in ("notes.txt", "rf.h5"):
        (tmp_path / name).write_text("nothing")
        with refused(name):
            logic.import_file(tmp_path / name)
    assert node_ids() == before


def test_a_run_that_does_not_block_ends_by_itself_or_says_why_not(logic):
    logic.parameters.ct = add_volume(bony_cube(), "CT")
    job = logic.run("dose", blocking=False)
    with refused("is running"):
        logic.apply()
    assert (job.state, logic.parameters.dose) == ("running", None)
    wait_until(lambda: job.state != "running")
    assert (job.state, logic.parameters.dose.GetName()) == ("finished", "Planned dose")

    job = logic.run("dose", blocking=False)
    psutil.Process(job.pid).kill()
    wait_until(lambda: job.state != "running")
    assert (job.state, "out of memory" in job.error) == ("failed", True)


def test_misspelt_parameters_and_scenes_from_later_versions_are_refused(logic):
    with pytest.raises(AttributeError, match="snr_db"):
        logic.parameters.snr = 20
    with refused("choose from: fast, kspace, kwave"):
        logic.parameters.engine = "rtk"
    logic.getParameterNode().SetAttribute("ProtonVerify.format_version", "2")
    with refused("later ProtonVerify"):
        logic.run("dose")


@pytest.fixture
def lacking(monkeypatch):
    """Packages that Slicer seems to lack."""
    names = {"numba", "torch"}
    monkeypatch.setattr(slicer.packaging, "pip_check", lambda requirement: requirement.name not in names)
    return names


def test_only_missing_packages_are_installed_and_the_others_are_pinned(monkeypatch, lacking):
    calls = []

    def pip_ensure(requirements, constraints, requester):
        calls.append(([one.name for one in requirements], Path(constraints).read_text().split()))
        lacking.clear()

    def install_torch(askConfirmation, torchVersionRequirement):
        calls.append(askConfirmation)
        lacking.remove("torch")
        return object()

    extension = types.SimpleNamespace(
        PyTorchUtilsLogic=lambda: types.SimpleNamespace(installTorch=install_torch)
    )
    monkeypatch.setattr(extension, "__spec__", object(), raising=False)
    monkeypatch.setitem(sys.modules, "PyTorchUtils", extension)
    monkeypatch.setattr(slicer.packaging, "pip_ensure", pip_ensure, raising=False)
    dependencies.ensure_dependencies()
    asked, (installed, pinned) = calls
    assert (asked, installed) == (True, ["numba"])
    assert f"numpy=={importlib.metadata.version('numpy')}" in pinned


def test_nothing_runs_or_is_installed_without_consent(monkeypatch, lacking, tmp_path):
    def declined(*_, **__):
        raise RuntimeError("User declined package installation")

    monkeypatch.setattr(slicer.packaging, "pip_ensure", declined, raising=False)
    with refused("needs numba"):
        SyntheticCT4DLogic().load_sample()
    monkeypatch.setenv("PROTONVERIFY_PEERS", str(tmp_path))
    monkeypatch.setattr(slicer.util, "confirmOkCancelDisplay", lambda _: False)
    with refused(re.escape(process.REQUIREMENTS["rtk"])):
        dependencies.ensure_engine("rtk")
    assert not list(tmp_path.iterdir())
