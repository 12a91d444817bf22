"""The training commands, on tiny stand-ins for the cases, which take a minute each to simulate."""

import numpy as np
import pytest

from protonverify.core.grid import Grid
from protonverify.networks.cascade import Cascade
from protonverify.networks.three_view import ThreeView
from protonverify.networks.weights import load_weights
from protonverify.workflows import acoustic_cases, sct_cases
from support import command, gaussian_dose, water_cube


def test_a_cascade_is_trained_with_the_papers_preset(tmp_path, monkeypatch):
    grid = Grid.centred((48, 48, 48), 2)
    doses = np.array([gaussian_dose(grid, (x_mm, 0, 0)).values for x_mm in (-5, 5)])
    tissue = np.full(grid.shape, 312, np.float32)
    case = {
        "reversed_pa": doses * tissue,
        "dose_gy": doses,
        "pascal_per_gray": tissue,
        "true_pascal_per_gray": tissue,
    }
    monkeypatch.setattr(acoustic_cases, "make_case", lambda *_: case)
    settings = ("--cases", 2, "--steps", 60, "--preset", "paper")
    command("train", "acoustic", "--cache", tmp_path, *settings, "--out", tmp_path / "weights")
    model, card = load_weights(tmp_path / "weights", Cascade)
    sample = acoustic_cases.delivery(case)
    assert card["training"]["preset"] == "paper"
    assert model.loss(*sample).item() == pytest.approx(card["validation_loss"], rel=0.02)
    assert card["validation_loss"] < Cascade().eval().loss(*sample).item()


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
