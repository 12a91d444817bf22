"""Beam models, CT calibrations, outlines and overrides."""

import numpy as np
import pytest

from protonverify.core.grid import Grid
from protonverify.core.sampling import sample_points
from protonverify.core.structures import Material, Structures
from protonverify.core.volume import Volume
from protonverify.dose.calibration import GENERIC_CALIBRATION
from protonverify.dose.matter import stopping_power_of
from protonverify.io.beam_model import read_beam_model
from protonverify.io.calibration import read_calibration
from protonverify.io.volumes import read_structures
from support import ball, real_data, refused, water_cube

MODEL = """#"BMODPOS 500.0 mm",,,,,,,,,
E,E real,sigma [MeV],protons/MU,x,y,x',y',cx,cy
70,71.5,1.2,2.1e6,4.5,3.5,0.006,0.005,0.3,0.7
200,200.5,0.5,4.2e6,3.5,2.5,0.003,0.002,-0.4,0.1
"""
CALIBRATION = "HU,stopping power\n-1000,0.001\n0,1.0\n1000,1.52\n"
AS_PEOPLE_SAVE = [
    lambda text: text,
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: text.replace(",", ";").replace(".", ","),
    lambda text: text.replace(",", "\t").replace(".", ","),
    lambda text: text.replace(",", "   "),
    lambda text: text.replace("\n", ",checked\n").replace("-", "\N{MINUS SIGN}"),
    lambda text: text.replace(",", ", ").upper(),
    lambda text: "2026 commissioning, room 2\n\n" + text.replace("\n", "\n,,\n"),
    lambda text: "\n".join(
        ",".join(f'"{cell}"' for cell in line.split(",")) for line in text.replace('"', "").splitlines()
    ),
    lambda text: "\n".join(reversed(text.splitlines())),
]


def saved(folder, text):
    (folder / "table.csv").write_text(text, "utf-8", newline="")
    return folder / "table.csv"


@pytest.mark.parametrize("change", AS_PEOPLE_SAVE)
def test_tables_read_the_same_however_they_are_saved(tmp_path, change):
    model = read_beam_model(saved(tmp_path, change(MODEL)))
    assert (model.plane_mm, list(model.spread_mev)) == (500, [1.2, 0.5])
    assert model.protons_per_mu * model.mean_mev == pytest.approx([2.1e6 * 71.5, 4.2e6 * 200.5])
    assert model.optics[1, 0].tolist() == [1, 3.5, 0.003, -0.4, 2.5, 0.002, 0.1]
    calibration = read_calibration(saved(tmp_path, change(CALIBRATION)))
    assert (calibration.hu, calibration.relative_stopping_power) == ((-1000, 0, 1000), (0.001, 1, 1.52))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("BMODPOS", "plane", "where its spots are defined"),
        (",0.3,0.7", ",0.3", "9 or 10 numbers"),
        (",4.5,", ",n/a,", "not all numbers"),
        (",4.5,", ",none,", "not all numbers"),
        ("\n70,", "\n#REF!,", "Line 3 .* not all numbers"),
        ("0.006", "6", "divergence in rad at 70 MeV"),
        ("4.2e6", "4.2", "protons per MU at 200 MeV"),
    ],
)
def test_a_doubtful_beam_model_is_refused(tmp_path, old, new, cause):
    with refused(cause):
        read_beam_model(saved(tmp_path, MODEL.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("stopping power", "value", "must say in its heading"),
        ("stopping power", "electron density", "must say in its heading"),
        ("1.52", "NaN", "Line 4 .* not all numbers"),
        ("\n0,", "\n(0),", "Line 3 .* not all numbers"),
        ("-1000,", "-500,", "from air"),
        ("\n0,", "\n-1000,", "two values for -1000"),
    ],
)
def test_a_doubtful_calibration_is_refused(tmp_path, old, new, cause):
    with refused(cause):
        read_calibration(saved(tmp_path, CALIBRATION.replace(old, new)))


def test_densities_become_the_stopping_powers_of_icru_tissues(tmp_path):
    calibration = read_calibration(
        saved(tmp_path, "HU;density\n-1000;0.0012\n-100;0.92\n0;1\n40;1.05\n1600;1.92\n")
    )
    found = np.interp([-100, 40, 1600], calibration.hu, calibration.relative_stopping_power)
    # PSTAR at 100 MeV over water's 7.289 MeV cm^2/g: adipose tissue, skeletal muscle and cortical bone.
    assert found == pytest.approx(np.array([0.92, 1.05, 1.92]) * [1.033, 0.99, 0.885], rel=0.012)


def test_mcsquares_library_reads_with_its_spread_in_percent_and_its_range_shifter():
    model = read_beam_model(real_data("beam-models/BDL_default_UN_RangeShifter.txt"))
    assert (model.plane_mm, model.source_distance_mm, len(model.nominal_mev)) == (410, (2234.8, 1859.1), 26)
    assert model.range_shifters_mm == {"RS_Block": 73.1}
    assert model.at(np.array([150]), model.spread_mev) == pytest.approx(1.5 * 0.629056)
    assert model.optics[0, :, [0, 1, 4]] == pytest.approx(
        np.array([[0.97, 0.03], [7.833829, 31.288536], [7.192081, 31.039607]])
    )


def test_raystations_materials_get_their_stopping_powers():
    materials = read_structures(real_data("ion-plans/raystation-opposed/structures.dcm")).materials
    assert materials["External"].role == "outline"
    assert materials["PMMA"].stopping_power == pytest.approx(1.19 * 7.095 / 7.289, rel=0.003)  # PSTAR


def test_the_outline_clears_all_but_supports_and_the_smaller_override_wins():
    ct, wide = water_cube(100), Grid.centred((50, 90, 50), 2)
    balls = {
        "body": (30, (0, 0, 0)),
        "rest": (6, (40, 0, 0)),
        "pin": (5, (0, 0, 0)),
        "gas": (15, (0, 0, 0)),
        "couch": (9, (0, 70, 0)),
    }
    materials = {
        "body": Material("outline"),
        "rest": Material("support"),
        "pin": Material("", 3.2),
        "gas": Material("", 0.5),
        "couch": Material("support", 0.2),
    }
    structures = Structures(
        {name: Volume(ball(wide, *one), wide) for name, one in balls.items()}, materials=materials
    )
    points_mm = np.array([(0, 0, 0), (10, 0, 0), (22, 0, 0), (40, 0, 0), (-40, 0, 0), (0, 70, 0)], float)
    found = sample_points(stopping_power_of(ct, GENERIC_CALIBRATION, structures), points_mm, np.nan)
    assert found == pytest.approx([3.2, 0.5, 1, 1, 0, 0.2], abs=0.01)
    with refused("outline with a density"):
        stopping_power_of(None, GENERIC_CALIBRATION, structures)
