"""The training commands, on tiny stand-ins for the cases, which take a minute each to simulate."""

import numpy as np
import pytest

from protonverify.acoustics.probe import Probe
from protonverify.core.grid import Grid
from protonverify.networks.cascade import Cascade
from protonverify.networks.three_view import ThreeView
from protonverify.networks.weights import load_weights
from protonverify.workflows import acoustic_cases, sct_cases
from support import command, gaussian_dose, water_cube


@pytest.fixture
def case(monkeypatch):
    grid = Grid.centred((56, 48, 48), 2.5)  # on far smaller ones, torch's bfloat16 gradients are wrong
    doses = np.array([gaussian_dose(grid, (x_mm, 0, 0), peak_gy=1).values for x_mm in (-5, 5)])
    tissue = np.full(doses.shape, 312, np.float32)
    case = {
        "reversed_pa": doses * tissue,
        "smooth_gy": np.stack([doses**0.5] * 2, axis=1),
        "pascal_per_gray": tissue,
        "true_pascal_per_gray": tissue,
        "dose": doses,
        "iterations": np.array([2, 2]),
    }
    monkeypatch.setattr(acoustic_cases, "make_case", lambda *_: case)
    return np.array([acoustic_cases.sample(case, row) for row in range(2)])


def test_a_cascade_is_trained_with_the_papers_preset(tmp_path, case):
    settings = ("--cases", 2, "--steps", 60, "--preset", "paper", "--pitch-mm", 1)
    command("train", "acoustic", "--cache", tmp_path, *settings, "--out", tmp_path / "weights")
    model, card = load_weights(tmp_path / "weights", Cascade)
    assert (card["training"]["preset"], [probe["pitch_mm"] for probe in card["probes"]]) == ("paper", [1])
    assert model.loss(case).item() == pytest.approx(card["validation_loss"], rel=0.02)
    assert card["validation_loss"] < Cascade().eval().loss(case).item()


def test_the_shipped_cascade_is_fine_tuned(tmp_path, case):
    settings = ("--cases", 2, "--steps", 30, "--start-from", "shipped")
    card = command("train", "acoustic", "--cache", tmp_path, *settings, "--out", tmp_path / "weights")
    shipped, its_card = load_weights(None, Cascade)
    assert card["training"]["started_from"]["sha256"] == its_card["sha256"]
    assert card["validation_loss"] < 0.8 * shipped.loss(case, squared=False).item()


def test_a_simulated_case_has_the_smooth_dose_where_the_true_one_is(tmp_path, monkeypatch):
    monkeypatch.setattr(acoustic_cases, "DELIVERIES", 1)
    case = acoustic_cases.make_case(0, 5, tmp_path, acoustic_cases.Sources((), (Probe(),)))
    *_, smooth, _, dose = acoustic_cases.sample(case, 0)
    assert 0.85 < np.corrcoef(smooth.ravel(), dose.ravel())[0, 1] < 0.999


def test_three_views_learn_to_remove_shading(tmp_path, monkeypatch):
    true_hu = water_cube(44).values
    cbct_hu = 0.7 * (true_hu + 1000) - 1000
    monkeypatch.setattr(
        sct_cases, "make_case", lambda *_: {"cbct_hu": cbct_hu[None], "true_hu": true_hu[None]}
    )
    monkeypatch.setattr(sct_cases, "PATCH_VOXELS", [(32, 32)] * 3)
    command("train", "sct", "--cache", tmp_path, "--cases", 2, "--steps", 100, "--out", tmp_path / "weights")
    model, _ = load_weights(tmp_path / "weights", ThreeView)
    assert np.abs(model.predict(cbct_hu)[true_hu == 0]).mean() < 100  # from 300
