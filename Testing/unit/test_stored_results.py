import hashlib
import json
from dataclasses import dataclass, replace
from xml.etree import ElementTree

import numpy as np
import pytest

from protonverify.cbct.geometry import Geometry, Scan
from protonverify.core.progress import stage
from protonverify.io.output import files_in, new_file
from protonverify.io.results import new_result
from protonverify.io.scan import read_scan, write_scan
from support import refused


@dataclass
class Settings:
    seed: int = 7


def write_result(path, text, overwrite=False, inputs=None):
    with new_result(path, overwrite, "test", Settings(), inputs or {}) as result, stage("Writing"):
        (result.folder / "dose.txt").write_text(text)


def test_a_result_records_how_it_was_made_but_no_path(tmp_path):
    given = tmp_path / "Patient Name.txt"
    given.write_bytes(b"abc")
    write_result(tmp_path / "out", "first", inputs={"ct": given})
    text = (tmp_path / "out" / "result.json").read_text()
    record = json.loads(text)
    assert (record["format_version"], record["seed"], record["files"]) == (1, 7, ["dose.txt"])
    assert record["inputs_sha256"] == {"ct": hashlib.sha256(b"abc").hexdigest()}
    assert set(record["timings_s"]) == {"Writing", "total"}
    assert "Patient Name" not in text


def test_a_result_is_replaced_only_on_request(tmp_path):
    write_result(tmp_path / "out", "first")
    with refused("--overwrite"):
        write_result(tmp_path / "out", "second")
    assert (tmp_path / "out" / "dose.txt").read_text() == "first"
    write_result(tmp_path / "out", "third", overwrite=True)
    assert (tmp_path / "out" / "dose.txt").read_text() == "third"


def test_a_users_own_file_is_never_replaced_with_a_result(tmp_path):
    write_result(tmp_path / "out", "first")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    with refused("notes.txt"):
        write_result(tmp_path / "out", "second", overwrite=True)


def test_a_file_saved_there_during_the_run_is_not_lost(tmp_path):
    write_result(tmp_path / "out", "first")
    with refused("notes.txt"), new_result(tmp_path / "out", True, "test", Settings(), {}):
        (tmp_path / "out" / "notes.txt").write_text("mine")
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_an_interrupted_run_leaves_the_earlier_result_and_nothing_else(tmp_path):
    write_result(tmp_path / "out", "first")
    with (
        pytest.raises(KeyboardInterrupt),
        new_result(tmp_path / "out", True, "test", Settings(), {}) as result,
    ):
        (result.folder / "dose.txt").write_text("half")
        raise KeyboardInterrupt
    with pytest.raises(OSError), new_file(tmp_path / "plan.dcm", False) as path:
        path.write_text("half")
        raise OSError("disk full")
    assert files_in(tmp_path) == ["out/dose.txt", "out/result.json"]
    assert (tmp_path / "out" / "dose.txt").read_text() == "first"


@pytest.fixture
def scan():
    geometry = Geometry.half_fan((1.0, 2.0, 3.0), views=24, pixel_mm=12)
    rng = np.random.default_rng(0)
    return Scan(rng.random((24, *geometry.shape), np.float32), geometry, np.arange(24) / 3, rng.random(24))


def test_a_scan_reads_back_as_written(tmp_path, scan):
    write_scan(tmp_path, scan)
    found = read_scan(tmp_path)
    for name in ("line_integrals", "times_s", "breathing"):
        assert np.array_equal(getattr(found, name), getattr(scan, name))
    for name, value in vars(scan.geometry).items():
        assert getattr(found.geometry, name) == pytest.approx(value)


def add_to_geometry(folder, tag, value):
    tree = ElementTree.parse(folder / "geometry.xml")
    ElementTree.SubElement(tree.getroot(), tag).text = str(value)
    tree.write(folder / "geometry.xml")


def test_a_detector_offset_in_the_geometry_moves_the_pixels(tmp_path, scan):
    write_scan(tmp_path, scan)
    add_to_geometry(tmp_path, "ProjectionOffsetX", -40)
    assert read_scan(tmp_path).geometry.u_mm == pytest.approx(scan.geometry.u_mm - 40)


def test_a_tilted_detector_is_refused(tmp_path, scan):
    write_scan(tmp_path, scan)
    add_to_geometry(tmp_path, "InPlaneAngle", 0.5)
    with refused("InPlaneAngle"):
        read_scan(tmp_path)


def test_projections_that_do_not_fit_the_geometry_are_refused(scan):
    with refused("23 projections, 24 angles"):
        replace(scan, line_integrals=scan.line_integrals[1:])
    with refused("line integrals"):
        replace(scan, line_integrals=scan.line_integrals * 6e4)
