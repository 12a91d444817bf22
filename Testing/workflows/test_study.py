"""The study, cut down to two deliveries on one phantom."""

import csv

import numpy as np
import pytest

from protonverify.acoustics.probe import Probe
from protonverify.core.grid import Grid
from protonverify.metrics.delivery_errors import errors_in_dose
from protonverify.workflows import study
from support import command, gaussian_dose


def test_the_errors_in_a_dose_are_those_that_made_it():
    grid = Grid.centred((40, 40, 60), 2)
    planned = [gaussian_dose(grid, (x_mm, 0, 0), 9) for x_mm in (-15, 15)]
    first, second = (
        gaussian_dose(grid, (-15 + 6, 3, -4), 9, 1.2),
        gaussian_dose(grid, (15 + 2, 3, -4), 9, 0.8),
    )
    directions = np.array([(1.0, 0, 0), (-1, 0, 0)])
    found = errors_in_dose(first.with_values(first.values + second.values), planned, directions)
    assert np.concatenate(found) == pytest.approx((0, 3, -4, 6, -2, 1.2, 0.8), abs=0.1)


def test_the_study_scores_both_methods_and_their_controls(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "KINDS", ("correct", "random"))
    monkeypatch.setattr(study, "PROBES", {"paper's probe": Probe()})
    settings = ("--phantoms", 1, "--courses", 1, "--realistic", 0, "--snr-db", "5,10", "--seed", 2)
    record = command("acoustic", "study", *settings, "--out", tmp_path / "study")
    without, with_plan = (
        record["metrics"][name]["paper's probe"]["all"] for name in ("without_plan", "with_plan")
    )
    assert with_plan["rmse"]["mean"] < without["rmse"]["mean"] < 0.04
    assert without["dropped_beam_output"]["mean"] < 0.2
    assert with_plan["verdicts"] == {
        "correct": {"pass": 1},
        "random": {"fail": 1},
        "dropped": {"fail": 1},
        "zeroed": {"inconclusive": 1},
        "swapped": {"inconclusive": 1},
    }
    with (tmp_path / "study/without_plan.csv").open(encoding="utf-8-sig") as file:
        assert sorted(float(row["snr_db"]) for row in csv.DictReader(file)) == [5, 10, 10]
    assert "All RF is simulated" in (tmp_path / "study/report.html").read_text("utf-8")
    assert [path.name for path in tmp_path.iterdir()] == ["study"]
