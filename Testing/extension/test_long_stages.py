"""The acoustic module's stages that take minutes."""

import pytest

from ProtonAcousticDose import ProtonAcousticDoseLogic
from support import refused

pytestmark = pytest.mark.slow


@pytest.fixture
def logic():
    logic = ProtonAcousticDoseLogic()
    logic.parameters.dose_engine = "pencil"
    logic.load_sample()
    return logic


def test_prepared_responses_and_a_baseline_show_a_weak_fraction(logic):
    parameters = logic.parameters
    logic.run("simulate", "prepare")
    parameters.update(baseline=parameters.rf, output="0.92", seed=1)
    logic.run("simulate", "verify")
    assert [beam["output"] for beam in parameters.verification["beams"]] == pytest.approx(
        [0.92] * 2, abs=0.02
    )
    assert "prepared" in parameters.verification["inputs_sha256"]


def test_weights_are_fine_tuned_for_another_probe(logic):
    parameters = logic.parameters
    parameters.update(frequency_khz=400.0, training_cases=2, training_steps=10)
    logic.run("simulate")
    with refused("the weights are for"):
        logic.run("reconstruct")
    logic.run("train", "reconstruct")
    assert parameters.metrics["rf_correlation"] > 0.9


def test_the_study_leaves_its_report(logic, tmp_path):
    logic.parameters.update(target="", study_phantoms=1, study_courses=1, study_realistic=0)
    logic.run("study")
    assert logic.parameters.metrics["with_plan"]["AC-coupled"]["all"]["deliveries"] == 3
    assert "Dose RMSE" in logic.save_report(tmp_path / "report").read_text("utf-8")
