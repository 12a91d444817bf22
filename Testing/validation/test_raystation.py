"""Plans on solid water against the doses that RayStation calculated for them."""

import numpy as np
import pytest

from protonverify.io.volumes import read_dose, write_volume
from support import command, real_data


def recalculate(folder, like, out, model, *more):
    given = (
        "--plan",
        folder / "plan.dcm",
        "--structures",
        folder / "structures.dcm",
        "--grid",
        folder / like,
    )
    command(
        "dose",
        *given,
        "--beam-model",
        real_data(f"beam-models/DCPT_beam_model__{model}.csv"),
        *more,
        "--out",
        out,
    )
    return read_dose(out)


@pytest.fixture(scope="module")
def opposed(tmp_path_factory):
    """RayStation's doses run along the vertical; the plan was turned to 90 and 270 degrees afterwards."""
    folder, out = real_data("ion-plans/raystation-opposed"), tmp_path_factory.mktemp("opposed")
    first, second = (
        recalculate(
            folder, "dose_total.dcm", out / f"beam{n}.dcm", "v5", "--beam", n, "--gantry", angle, "--seed", n
        )
        for n, angle in ((1, 0), (2, 180))
    )
    write_volume(out / "total.dcm", first.with_values(first.values + second.values))
    return folder, out


@pytest.mark.parametrize("name", ["beam1", "beam2", "total"])
def test_two_opposed_beams_agree_in_gray(opposed, name, record_property):
    paths = opposed[0] / f"dose_{name}.dcm", opposed[1] / f"{name}.dcm"
    passed = command("compare", "dose", *paths, "--gamma", "2,2")["gamma_pass_percent"]
    theirs, ours = (read_dose(path).values for path in paths)
    high = theirs > 0.5 * theirs.max()
    scale = ours[high].sum(dtype=float) / theirs[high].sum(dtype=float)
    record_property("gamma_percent, scale", (passed, scale))
    assert passed >= 97
    assert scale == pytest.approx(1, abs=0.03)


def test_a_spread_out_bragg_peak_ends_within_1_mm(tmp_path, record_property):
    folder = real_data("ion-plans/raystation-sobp")
    ours = recalculate(folder, "dose.dcm", tmp_path / "dose.nrrd", "v2", "--uncertainty-percent", 3)
    x_mm, y_mm, z_mm = (part.ravel() for part in ours.grid.coordinates_mm())
    ends_mm = []
    for dose in (read_dose(folder / "dose.dcm"), ours):
        curve = dose.values[abs(z_mm) < 30][:, :, abs(x_mm) < 30].mean(axis=(0, 2))
        level = 0.8 * curve[abs(y_mm) < 30].mean()
        last = np.flatnonzero(curve > level)[-1]
        ends_mm.append(np.interp(level, curve[[last + 1, last]], y_mm[[last + 1, last]]))
    record_property("range_error_mm", ends_mm[1] - ends_mm[0])
    assert ends_mm[1] == pytest.approx(ends_mm[0], abs=1)
