import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from protonverify.acoustics.probe import Pose, Probe, Recording, description_of
from protonverify.acoustics.tissue import TISSUES
from protonverify.io.prepared import read_prepared
from protonverify.io.rf import read_rf, read_rfs, write_rf
from protonverify.io.tissue_table import read_tissues
from support import PATIENT, real_data, refused

PROBE = Probe(elements=(4, 6), pitch_mm=2.5, samples=50)
SAMPLES = np.random.default_rng(0).standard_normal((2, 24, 50), np.float32)
RECORDING = Recording(SAMPLES, PROBE, Pose.transperineal((1, 2, 3)), 2.5, PATIENT, (3, 1))
CUBE = SAMPLES.reshape(2, 4, 6, 50)


def describe(path, **changes):
    stated = description_of(RECORDING) | {"probe": {"elements": [4, 6], "pitch_mm": 2.5}} | changes
    path.with_suffix(".json").write_text(json.dumps(stated), "utf-8-sig")
    return path


def test_rf_reads_back_with_its_probe_and_beams_but_no_name(tmp_path):
    write_rf(tmp_path / "rf.h5", RECORDING)
    found = read_rf(tmp_path / "rf.h5")
    assert np.array_equal(found.rf, SAMPLES)
    assert description_of(found) == description_of(RECORDING)
    assert found.patient.frame_of_reference_uid == PATIENT.frame_of_reference_uid
    assert PATIENT.name.encode() not in (tmp_path / "rf.h5").read_bytes()
    with h5py.File(tmp_path / "rf.h5") as file:
        assert np.array_equal(file["binary_time_series_data"][7, :, 0, 1], SAMPLES[1, 7])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "later ProtonVerify"),
        ({"probe": {"elements": [4, 6], "pitch_mm": 2.5, "samples": 49}}, "shape"),
        ({"probe": {"elements": [4, 6], "pitch_mm": 2.5, "sampling_rate_hz": 4e6}}, "was sampled at"),
        ({"probe": {"elements": [400, 6]}}, "width"),
        ({"beams": [1, 1]}, "distinct beams"),
        ({"beams": []}, "one frame for each"),
        ({"sensitivity_per_pa": -1}, "positive"),
        ({"pose": {}}, "cannot be read"),
    ],
)
def test_rf_with_a_wrong_description_is_refused(tmp_path, change, cause):
    write_rf(tmp_path / "rf.h5", RECORDING)
    with h5py.File(tmp_path / "rf.h5", "r+") as file:
        file.attrs["protonverify"] = json.dumps(json.loads(file.attrs["protonverify"]) | change)
    with refused(cause):
        read_rf(tmp_path / "rf.h5")


@pytest.mark.parametrize("values", [SAMPLES, SAMPLES.T, CUBE, CUBE.T, np.moveaxis(CUBE, 0, -1)[None]])
@pytest.mark.parametrize("name", ["rf.npy", "rf.mat", "hdf5.MAT"])
def test_an_array_is_read_whatever_the_order_of_its_axes(tmp_path, name, values):
    path = describe(tmp_path / name)
    if name == "rf.npy":
        np.save(path, values)
    elif name == "rf.mat":
        savemat(path, {"data": values, "fs": 5e6, "t": np.arange(50)})
    else:
        with h5py.File(path, "w") as file:
            file["data"] = values.T
    assert np.array_equal(read_rf(path).rf, SAMPLES)


def test_elements_may_be_listed_column_by_column(tmp_path):
    np.save(
        path := describe(tmp_path / "rf.npy", column_by_column=True), CUBE.swapaxes(1, 2).reshape(2, 24, 50)
    )
    assert np.array_equal(read_rf(path).rf, SAMPLES)


@pytest.mark.parametrize(
    ("values", "changes", "cause"),
    [
        (SAMPLES[:, :, :24], {}, "another length for time"),
        (SAMPLES[:, 1:], {}, "expected axes"),
        (SAMPLES * 1j, {}, "real samples"),
        (np.abs(SAMPLES).astype(np.uint16), {}, "signed"),
        (SAMPLES * np.nan, {}, "NaN"),
        (SAMPLES.astype(object), {}, "cannot be read"),
        (SAMPLES, {"sensitivity": 1}, "unknown key 'sensitivity'"),
    ],
)
def test_an_ambiguous_or_unusable_array_is_refused(tmp_path, values, changes, cause):
    np.save(path := describe(tmp_path / "rf.npy", **changes), values)
    with refused(cause):
        read_rf(path)


def test_one_of_several_matlab_arrays_must_be_named(tmp_path):
    savemat(path := describe(tmp_path / "rf.mat"), {"noise": 0 * SAMPLES, "signal": SAMPLES})
    with refused("Name the RF"):
        read_rf(path)
    assert np.array_equal(read_rf(describe(path, variable="signal")).rf, SAMPLES)


@pytest.fixture
def foreign(tmp_path):
    """IPASC with its detectors shuffled, in the device's coordinates."""
    order = np.random.default_rng(1).permutation(24)
    with h5py.File(path := describe(tmp_path / "other.hdf5"), "w") as file:
        file["binary_time_series_data"] = np.moveaxis(SAMPLES[:, order], 0, -1)
        file["meta_data/ad_sampling_rate"] = 5e6
        for n, element in enumerate(order):
            position_m = np.array([element % 6, element // 6, 0]) * 2.5e-3
            file[f"meta_data_device/detectors/detection_element_{n}/detector_position"] = position_m
    return path


def test_another_programs_ipasc_file_is_ordered_by_its_detectors(foreign):
    assert np.array_equal(read_rf(foreign).rf, SAMPLES)
    with refused("do not lie as"):
        read_rf(describe(foreign, probe={"elements": [6, 4], "pitch_mm": 2.5}))


def test_a_gain_that_changes_with_time_is_refused(foreign):
    with h5py.File(foreign, "r+") as file:
        file["meta_data/time_gain_compensation"] = np.linspace(1, 2, 50)
    with refused("time_gain_compensation"):
        read_rf(foreign)


def test_rf_without_a_pose_is_refused():
    with refused("which probe"):
        read_rf(real_data("rf/ipasc_compatible_V1.hdf5"))


def test_beams_may_come_in_a_file_each(tmp_path):
    paths = [tmp_path / f"{n}.h5" for n in range(3)]
    for path, rf, beams in zip(paths, SAMPLES[[0, 1, 1]], [(3,), (1,), ()], strict=True):
        write_rf(path, replace(RECORDING, rf=rf[None], beams=beams))
    found = read_rfs(paths[:2])
    assert (found.beams, np.array_equal(found.rf, SAMPLES)) == ((3, 1), True)
    with refused("must each name their beams"):
        read_rfs(paths[1:])


def test_only_prepared_responses_are_read_as_such(tmp_path):
    np.savez(tmp_path / "other.npz", description=json.dumps({"format_version": 1}))
    np.savez(tmp_path / "later.npz", description=json.dumps({"format_version": 2}))
    for name, cause in (("other", "damaged"), ("later", "later ProtonVerify")):
        with refused(cause):
            read_prepared(tmp_path / f"{name}.npz")


TABLE = """Our tissues
Tissue;Density (kg/m3);From HU;Grüneisen;Sound speed (m/s);Attenuation (dB/cm/MHz)
Bone;1900;100;0,8;2000;10

Water;1000;-1000;0,11;1500;0,0022
Fat;920;-200;0,8;1480;0,5
Soft tissue;1040;-50;0,3;1540;1
"""


def test_a_tissue_table_is_read_by_its_heading(tmp_path):
    (path := tmp_path / "tissues.csv").write_text(TABLE, "utf-8")
    assert [replace(one, name="") for one in read_tissues(path)] == [replace(one, name="") for one in TISSUES]


def test_a_row_is_kept_whatever_its_label_holds(tmp_path):
    rows = "a&nbsp;b,-1000,1500,1000,0.11,0\na\tb,-200,1480,920,0.8,0.5\nc,-50,1540,1040,0.3,1\n"
    (path := tmp_path / "tissues.csv").write_text("Tissue,HU,Speed,Density,Grueneisen,Attenuation\n" + rows)
    assert [one.from_hu for one in read_tissues(path)] == [-1000, -200, -50]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("Density", "Mass", "heading"), ("920", "0,92", "density in kg"), ("-50", "-200", "same CT")],
)
def test_a_wrong_tissue_table_is_refused(tmp_path, old, new, cause):
    (path := tmp_path / "tissues.csv").write_text(TABLE.replace(old, new), "utf-8")
    with refused(cause):
        read_tissues(path)
