"""`acoustic verify` on a real pelvis, with RF from tissues that differ from the table."""

from dataclasses import replace

import numpy as np
import pytest

from protonverify.core.structures import centroid_mm
from protonverify.io.prepared import read_prepared
from protonverify.io.rf import read_rf, write_rf
from protonverify.io.volumes import read_ct, read_dose, read_structures, write_volume
from protonverify.workflows.verification import Tolerances, verify
from support import command, real_data, refused

WRONG_TISSUES = """HU,speed,density,Grueneisen,attenuation
-1000,1515,1000,0.12,0.0022
-200,1495,920,0.72,0.5
-50,1555,1040,0.27,1
100,1980,1900,0.88,10
"""
SHIFT_MM, RANGE_PERCENT, OUTPUTS = (0, -5, 4), (3, -2), (0.9, 1.0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    patient, folder = real_data("pelvis/test/pelvic-ref-003"), tmp_path_factory.mktemp("verify")
    ct = read_ct(patient / "ct")
    write_volume(folder / "ct.nrrd", ct)
    write_volume(folder / "day.nrrd", ct.shifted(np.array([0.6, -0.6, 0.5])))
    (folder / "tissues.csv").write_text(WRONG_TISSUES)
    target = ("--structures", patient / "rtstruct.dcm", "--target", "prostata")
    command(
        "plan",
        "--ct",
        patient / "ct",
        *target,
        "--gantry",
        "90,270",
        "--fractions",
        30,
        "--out",
        folder / "plan.dcm",
    )
    aim = "--aim={},{},{}".format(*centroid_mm(read_structures(target[1]).find("prostata")))
    day = (
        "--ct",
        folder / "day.nrrd",
        "--plan",
        folder / "plan.dcm",
        "--tissues",
        folder / "tissues.csv",
        aim,
    )
    errors = zip(("shift-mm", "range-percent", "output"), (SHIFT_MM, RANGE_PERCENT, OUTPUTS), strict=True)
    command("acoustic", "simulate", *day, "--out", folder / "right.h5")
    options = [f"--{name}={','.join(map(str, values))}" for name, values in errors]
    command("acoustic", "simulate", *day, *options, "--seed", 1, "--out", folder / "wrong.h5")
    planned = ("--ct", folder / "ct.nrrd", "--plan", folder / "plan.dcm")
    command("acoustic", "prepare", *planned, "--like", folder / "right.h5", "--out", folder / "prepared.npz")
    return folder


def verified(folder, rf, out, *more, ct="ct.nrrd"):
    planned = ("--ct", folder / ct, "--plan", folder / "plan.dcm", "--prepared", folder / "prepared.npz")
    return command("acoustic", "verify", *planned, "--rf", rf, *more, "--out", out)


@pytest.fixture(scope="module")
def judge(folder):
    prepared = read_prepared(folder / "prepared.npz")
    return lambda recording, baseline=None, **tolerances: verify(
        prepared, recording, Tolerances(**tolerances), baseline
    )


@pytest.fixture(scope="module")
def right(folder):
    return read_rf(folder / "right.h5")


def each(found, key):
    return [beam[key] for beam in found["beams"]]


def test_a_wrong_delivery_fails_and_its_errors_and_dose_are_found(folder, tmp_path, record_property):
    found = verified(folder, folder / "wrong.h5", tmp_path, "--baseline", folder / "right.h5")
    record_property("found", (found["shift_mm"], each(found, "range_error_percent"), each(found, "output")))
    assert (found["verdict"], len(found["reasons"]) >= 4) == ("fail", True)
    assert found["shift_mm"] == pytest.approx(SHIFT_MM, abs=1)
    assert each(found, "range_error_percent") == pytest.approx(RANGE_PERCENT, abs=0.7)
    assert each(found, "output") == pytest.approx(OUTPUTS, abs=0.03)
    assert np.abs(found["unobservable_direction"]) == pytest.approx((1, 0, 0))
    assert found["shift_interval_mm"][0] is None

    dose, planned = (read_dose(tmp_path / name) for name in ("dose.nrrd", "planned_dose.nrrd"))
    assert dose.grid.matches(read_ct(folder / "ct.nrrd").grid)
    assert (dose.kind.unit, dose.kind.period, dose.measured is not None) == ("Gy (RBE)", "fraction", True)
    assert np.median(planned.values[planned.values > 1.8]) == pytest.approx(2, rel=0.02)
    assert np.median(dose.values[dose.values > 1.7]) == pytest.approx(1.9, rel=0.04)
    assert found["metrics"]["gamma_pass_percent"] < 80
    assert "The range error of beam" in (tmp_path / "report.html").read_text("utf-8")


def test_a_right_delivery_passes_and_its_output_is_inside_the_interval(judge, right):
    found = judge(right)
    assert found["verdict"] == "pass"
    assert all(0.02 < abs(one["output"] - 1) < one["output_interval"] for one in found["beams"])
    assert judge(right, range_mm=0.2)["verdict"] != "pass"


def test_summed_rf_shows_the_same_errors(judge, folder):
    found = judge(read_rf(folder / "wrong.h5").summed)
    assert found["shift_mm"] == pytest.approx(SHIFT_MM, abs=1)
    assert each(found, "range_error_percent") == pytest.approx(RANGE_PERCENT, abs=1)


def test_a_right_delivery_passes_with_summed_rf_and_a_baseline(judge, right):
    assert judge(right.summed, replace(right.summed, rf=1.02 * right.summed.rf))["verdict"] == "pass"


def test_frames_are_matched_to_beams_by_number(judge, right):
    assert judge(replace(right, rf=right.rf[::-1], beams=(2, 1)))["verdict"] == "pass"
    with refused("the plan's are"):
        judge(replace(right, beams=(1, 3)))


def test_the_overall_output_is_judged_as_far_as_it_is_known(judge, right):
    weaker = replace(right, rf=0.92 * right.rf)
    assert [judge(weaker)["verdict"], judge(weaker, right)["verdict"]] == ["pass", "fail"]
    assert judge(replace(right, rf=0.6 * right.rf))["verdict"] == "fail"
    unscaled = judge(replace(right, rf=1e-6 * right.rf, sensitivity_per_pa=None))
    assert (unscaled["dose_scale"], each(unscaled, "output")) == ("relative", [None, None])
    assert "relative" in unscaled["not_checked"][-1]
    with refused("State both or neither"):
        judge(right, replace(right, sensitivity_per_pa=None))
    with refused("baseline cannot be used"):
        judge(right, replace(right, rf=0 * right.rf))


def test_a_dropped_beam_fails(judge, right):
    found = judge(replace(right, rf=right.rf * np.array([1, 0])[:, None, None]))
    assert (found["verdict"], found["beams"][1]["range_error_mm"]) == ("fail", None)
    assert found["beams"][1]["output"] < 0.02


SPOILT = {
    "zeroed": lambda rf: 0 * rf,
    "noise": lambda rf: np.random.default_rng(0).standard_normal(rf.shape, np.float32),
    "beams swapped": lambda rf: rf[::-1],
    "upside down": lambda rf: rf[:, ::-1],
    "inverted": lambda rf: -rf,
    "late": lambda rf: np.roll(rf, 30, axis=-1),
}


@pytest.mark.parametrize("fault", SPOILT)
def test_rf_that_the_model_cannot_explain_is_inconclusive(judge, right, fault):
    found = judge(replace(right, rf=SPOILT[fault](right.rf)))
    assert (found["verdict"], "beams" in found) == ("inconclusive", False)


def test_an_inconclusive_result_holds_no_dose(folder, right, tmp_path):
    write_rf(tmp_path / "rf.h5", replace(right, rf=0 * right.rf))
    assert verified(folder, tmp_path / "rf.h5", tmp_path / "out")["files"] == ["report.html"]


def test_responses_for_another_ct_or_pose_are_refused(folder, judge, right, tmp_path, capsys):
    with refused("another probe or pose"):
        judge(replace(right, pose=right.pose.moved((0, 3, 0))))
    with pytest.raises(AssertionError):
        verified(folder, folder / "right.h5", tmp_path, ct="day.nrrd")
    assert "these differ: ct_sha256" in capsys.readouterr().err
