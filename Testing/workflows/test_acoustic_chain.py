"""Simulated RF from a real pelvis, which no shipped network has seen."""

from dataclasses import replace

import numpy as np
import pytest

from protonverify.acoustics.probe import Pose
from protonverify.core.structures import centroid_mm
from protonverify.io.rf import read_rf
from protonverify.io.volumes import read_ct, read_dose, read_structures
from protonverify.metrics.agreement import compare_doses
from protonverify.metrics.gamma import GammaCriterion
from protonverify.workflows.acoustic import ReconstructionSettings, reconstruct_dose
from protonverify.workflows.acoustic_simulation import RecordingSettings, simulate_rf
from support import command, real_data, refused


@pytest.fixture(scope="module")
def patient():
    return real_data("pelvis/test/pelvic-ref-003")


@pytest.fixture(scope="module")
def aim_mm(patient):
    return tuple(centroid_mm(read_structures(patient / "rtstruct.dcm").find("prostata")))


@pytest.fixture(scope="module")
def folder(patient, aim_mm, tmp_path_factory):
    folder, ct = tmp_path_factory.mktemp("pelvis"), ("--ct", patient / "ct")
    target = ("--structures", patient / "rtstruct.dcm", "--target", "prostata")
    command("plan", *ct, *target, "--gantry", "90,270", "--dose-gy", 2, "--out", folder / "plan.dcm")
    command("dose", *ct, "--plan", folder / "plan.dcm", "--engine", "pencil", "--out", folder / "dose.dcm")
    aim = "--aim={},{},{}".format(*aim_mm)
    command("acoustic", "simulate", *ct, "--dose", folder / "dose.dcm", aim, "--out", folder / "rf.h5")
    command("acoustic", "reconstruct", *ct, "--rf", folder / "rf.h5", "--out", folder / "result")
    return folder


def test_the_dose_has_half_the_error_of_time_reversal_alone(folder, record_property):
    cascade, alone = (
        command("compare", "dose", folder / "dose.dcm", folder / "result" / name, "--normalise")
        for name in ("dose.nrrd", "time_reversal_dose.nrrd")
    )
    record_property(
        "rmse, gamma_percent, dice_90", [cascade[one] for one in ("rmse", "gamma_pass_percent", "dice_90")]
    )
    record_property("time_reversal_rmse", alone["rmse"])
    assert cascade["rmse"] <= min(0.04, alone["rmse"] / 2)


def test_the_dose_is_in_gray_on_the_cts_grid(patient, folder, record_property):
    assert read_dose(folder / "result" / "dose.nrrd").grid.matches(read_ct(patient / "ct").grid)
    compared = command(
        *("compare", "dose", folder / "dose.dcm", folder / "result" / "dose.nrrd"),
        *("--structures", patient / "rtstruct.dcm"),
    )
    mean_gy = compared["structures"]["prostata"]["evaluated"]["mean_gy"]
    record_property("in_gray", (mean_gy, compared["rmse_gy"], compared["gamma_pass_percent"]))
    assert mean_gy == pytest.approx(2, rel=0.08)


def test_a_shifted_weaker_delivery_is_seen_as_such(patient, aim_mm, folder, record_property):
    ct, planned, shift_mm = read_ct(patient / "ct"), read_dose(folder / "dose.dcm"), np.array([4, -5, 4])
    delivered = planned.shifted(shift_mm).with_values(0.8 * planned.values)
    shifted = reconstruct_dose(
        ct,
        simulate_rf(ct, delivered, RecordingSettings(Pose.transperineal(aim_mm))),
        ReconstructionSettings(),
    )
    before, after = read_dose(folder / "result" / "dose.nrrd"), shifted.dose
    hot_before, hot_after = before.values > 0.7 * 2, after.values > 0.7 * 1.6
    found_mm = after.grid.points_mm(hot_after).mean(axis=0) - before.grid.points_mm(hot_before).mean(axis=0)
    record_property("shift_mm", found_mm)
    assert found_mm[1:] == pytest.approx(shift_mm[1:], abs=1)
    # The beams' ends face along the array, which hears little of them.
    assert found_mm[0] == pytest.approx(shift_mm[0], rel=0.5)
    assert after.values[hot_after].mean() / before.values[hot_before].mean() == pytest.approx(0.8, rel=0.05)


def test_the_papers_chain_runs_on_the_shipped_weights(patient, folder, record_property):
    found = reconstruct_dose(
        read_ct(patient / "ct"), read_rf(folder / "rf.h5"), ReconstructionSettings("paper")
    )
    rmse = compare_doses(read_dose(folder / "dose.dcm"), found.dose, GammaCriterion(5, 5), True).metrics[
        "rmse"
    ]
    record_property("rmse", rmse)
    assert len(found.metrics["time_reversal_residuals"]) > 2
    assert rmse < 0.08


def test_rf_with_the_wrong_pose_gives_no_dose(patient, folder):
    recording = read_rf(folder / "rf.h5")
    upside_down = replace(recording, pose=replace(recording.pose, row_direction=(-1, 0, 0)))
    with refused("cannot be trusted"):
        reconstruct_dose(read_ct(patient / "ct"), upside_down, ReconstructionSettings())


def test_a_probe_that_the_weights_do_not_know_is_refused(patient, folder):
    recording = read_rf(folder / "rf.h5")
    other = replace(recording, probe=replace(recording.probe, centre_frequency_hz=300e3))
    with refused("the weights are for"):
        reconstruct_dose(read_ct(patient / "ct"), other, ReconstructionSettings())
