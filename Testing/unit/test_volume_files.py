import itertools
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from protonverify.core.grid import Grid
from protonverify.core.sampling import sample_points
from protonverify.core.structures import Structures, centroid_mm
from protonverify.core.volume import Dose, DoseKind, PhaseSeries, Volume
from protonverify.io.volumes import (
    read_ct,
    read_dose,
    read_series,
    read_structures,
    read_volume,
    write_segmentation,
    write_series,
    write_volume,
)
from support import PATIENT, as_itk, ball, filled, gaussian_dose, real_data, refused, write_dicom_ct

CENTRE_MM = (10, -20, 30)
ALL_48_ORIENTATIONS = [
    np.eye(3)[list(order)] * np.array(signs)[:, None]
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def ramp_hu(x, y, z):
    return 3 * x + 5 * y - 7 * z - 300


def ramp_ct(axes=((1, 0, 0), (0, 1, 0), (0, 0, 1))):
    grid = Grid.centred((7, 9, 11), (2, 3, 4), CENTRE_MM, axes)
    return Volume(filled(grid, ramp_hu), grid)


def assert_is_the_upright_ramp(ct):
    assert ct.grid.axes == pytest.approx(np.eye(3))
    assert ct.grid.centre_mm == pytest.approx(CENTRE_MM)
    assert ct.values == pytest.approx(filled(ct.grid, ramp_hu), abs=0.01)


@pytest.mark.parametrize("form", ["dicom", ".nrrd", ".nii.gz", ".mha"])
def test_a_ct_reads_the_same_in_every_orientation(tmp_path, form):
    for n, axes in enumerate(ALL_48_ORIENTATIONS):
        path = tmp_path / f"ct {n}{form}"
        if form == "dicom":
            write_dicom_ct(path, ramp_ct(axes))
        else:
            sitk.WriteImage(as_itk(ramp_ct(axes)), path)
        assert_is_the_upright_ramp(read_ct(path))


def test_an_oblique_ct_is_resampled_upright(tmp_path):
    write_dicom_ct(tmp_path, ramp_ct(Rotation.from_euler("xz", (12, 25), degrees=True).as_matrix()))
    ct = read_ct(tmp_path)
    assert ct.grid.axes == pytest.approx(np.eye(3))
    assert sample_points(ct, np.array([12.0, -22, 31]), 0) == pytest.approx(ramp_hu(12, -22, 31), abs=1)


def test_stray_files_beside_the_slices_change_nothing(tmp_path):
    write_dicom_ct(tmp_path, ramp_ct())
    write_dicom_ct(tmp_path, ramp_ct(), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_volume(tmp_path / "dose.dcm", gaussian_dose(ramp_ct().grid))
    (tmp_path / "notes.txt").write_text("exported on Monday")
    (tmp_path / "._slice.dcm").write_bytes(bytes(range(256)))
    ct = read_ct(tmp_path)
    assert_is_the_upright_ramp(ct)
    assert ct.patient == PATIENT


def test_a_missing_slice_is_refused(tmp_path):
    write_dicom_ct(tmp_path, ramp_ct())[3].unlink()
    with refused("missing slices"):
        read_ct(tmp_path)


@pytest.mark.filterwarnings("ignore:::pydicom")
def test_an_end_slice_is_refused_wherever_it_is_cut(tmp_path):
    path = write_dicom_ct(tmp_path, ramp_ct())[0]
    whole = path.read_bytes()
    for kept_bytes in range(0, len(whole) - 1, 7):
        path.write_bytes(whole[:kept_bytes])
        with refused("damaged"):
            read_ct(tmp_path)


def test_gantry_tilt_is_refused(tmp_path):
    write_dicom_ct(tmp_path, ramp_ct(), ImageOrientationPatient=[1, 0, 0, 0, 0.96, 0.28])
    with refused("gantry tilt"):
        read_ct(tmp_path)


def test_two_series_in_a_folder_are_refused_as_one_ct(tmp_path):
    write_dicom_ct(tmp_path, ramp_ct())
    write_dicom_ct(tmp_path, ramp_ct())
    with refused("2 CT series"):
        read_ct(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda hu: hu + 1024, "in HU"),
        (lambda hu: 0.02 * (1 + hu / 1000), "in HU"),
        (lambda hu: np.where(hu == 0, np.nan, hu), "NaN"),
    ],
)
def test_a_ct_that_is_not_in_hu_is_refused(tmp_path, change, cause):
    grid = Grid.centred((12,) * 3, 2)
    write_volume(tmp_path / "ct.nrrd", Volume(change(np.where(ball(grid, 9), 0.0, -1000)), grid))
    with refused(cause):
        read_ct(tmp_path / "ct.nrrd")


def test_padding_becomes_air(tmp_path):
    grid = Grid.centred((12,) * 3, 2)
    write_volume(tmp_path / "ct.nrrd", Volume(np.where(ball(grid, 9), 40.0, -3024), grid))
    assert set(np.unique(read_ct(tmp_path / "ct.nrrd").values)) == {-1000, 40}


def test_a_ct_and_a_dose_are_not_taken_for_each_other(tmp_path):
    write_volume(tmp_path / "ct.nrrd", ramp_ct())
    write_volume(tmp_path / "dose.nrrd", gaussian_dose(ramp_ct().grid, peak_gy=700))
    with refused("expected a dose"):
        read_dose(tmp_path / "ct.nrrd")
    with refused("expected a CT"):
        read_ct(tmp_path / "dose.nrrd")


@pytest.mark.parametrize("suffix", [".dcm", ".nrrd", ".nii.gz", ".mha"])
@pytest.mark.parametrize(
    "kind", [DoseKind("rbe", "course", "gy"), DoseKind("physical", "fraction", "relative")]
)
def test_a_dose_keeps_its_values_and_its_kind(tmp_path, suffix, kind):
    dose = replace(gaussian_dose(ramp_ct().grid, (12, -18, 25)), kind=kind)
    write_volume(tmp_path / f"dose{suffix}", dose)
    found = read_dose(tmp_path / f"dose{suffix}")
    assert found.kind == kind
    assert found.grid.matches(dose.grid)
    assert found.values == pytest.approx(dose.values, abs=2e-5)


def test_itk_reads_our_rtdose(tmp_path):
    dose = gaussian_dose(ramp_ct().grid, (12, -18, 25))
    write_volume(tmp_path / "dose.dcm", dose)
    image = sitk.ReadImage(tmp_path / "dose.dcm")
    assert (image.GetOrigin(), image.GetSpacing()) == (dose.grid.origin_mm, dose.grid.spacing_mm)
    scaling = float(image.GetMetaData("3004|000e"))
    assert sitk.GetArrayFromImage(image) * scaling == pytest.approx(dose.values, abs=2e-5)


def test_unmeasured_voxels_stay_marked_or_the_format_is_refused(tmp_path):
    grid = ramp_ct().grid
    dose = replace(gaussian_dose(grid), measured=Grid.centred((3, 3, 3), 2, CENTRE_MM))
    write_volume(tmp_path / "dose.mha", dose)
    assert read_dose(tmp_path / "dose.mha").measured == dose.measured
    for name in ("dose.dcm", "dose.nii.gz"):
        with refused("unmeasured"):
            write_volume(tmp_path / name, dose)


def test_a_dose_in_a_later_format_is_refused(tmp_path):
    image = as_itk(gaussian_dose(ramp_ct().grid))
    image.SetMetaData("ITK_FileNotes", "protonverify dose 2 []")
    sitk.WriteImage(image, tmp_path / "dose.nrrd")
    with refused("later ProtonVerify"):
        read_dose(tmp_path / "dose.nrrd")


@pytest.mark.parametrize("name", ["dose-feet-first.dcm", "dose-non-square-descending.dcm"])
def test_awkward_real_doses_have_their_voxels_where_the_standard_puts_them(name):
    path = real_data(f"awkward/{name}")
    dataset = pydicom.dcmread(path, force=True)
    dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    values = dataset.pixel_array * float(dataset.DoseGridScaling)
    frame, row, column = np.unravel_index(values.argmax(), values.shape)
    along_row, down = np.reshape(dataset.ImageOrientationPatient, (2, 3)).astype(float)
    offsets_mm = np.array(dataset.GridFrameOffsetVector, float)
    hottest_mm = (
        np.array(dataset.ImagePositionPatient, float)
        + column * dataset.PixelSpacing[1] * along_row
        + row * dataset.PixelSpacing[0] * down
        + (offsets_mm[frame] - offsets_mm[0]) * np.cross(along_row, down)
    )
    assert sample_points(read_dose(path), hottest_mm, 0) == pytest.approx(values.max(), rel=1e-3)


def test_a_real_dicom_ct_equals_itks_reading():
    folder = real_data("pelvis/test/pelvic-ref-003/ct")
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    ct = read_volume(folder)
    assert ct.grid.origin_mm == pytest.approx(image.GetOrigin())
    assert ct.grid.spacing_mm == pytest.approx(image.GetSpacing())
    assert np.array_equal(ct.values, sitk.GetArrayFromImage(image))


def breathing_ramps(count):
    return [ramp_ct().with_values(ramp_ct().values + n) for n in range(count)]


def assert_are_the_breathing_ramps(series, count):
    assert series.phases == pytest.approx(np.arange(count) / count)
    for n, volume in enumerate(series.volumes):
        assert_is_the_upright_ramp(volume.with_values(volume.values - n))


def test_a_series_reads_from_phase_files(tmp_path):
    write_series(tmp_path, PhaseSeries.evenly_spaced(breathing_ramps(6)))
    assert_are_the_breathing_ramps(read_series(tmp_path), 6)


@pytest.mark.parametrize("name", ["4d.nii.gz", "4d.seq.nrrd"])
def test_a_series_reads_from_one_file(tmp_path, name):
    images = list(map(as_itk, breathing_ramps(4)))
    sitk.WriteImage(sitk.JoinSeries(images) if "nii" in name else sitk.Compose(images), tmp_path / name)
    assert_are_the_breathing_ramps(read_series(tmp_path / name), 4)


def test_a_dicom_series_is_ordered_by_its_descriptions(tmp_path):
    for n, (volume, description) in enumerate(
        zip(breathing_ramps(4), ["Resp 3.0 B31f 0%", "Gated, 25.0%", "T=50%", "4D 75,0 %"], strict=True)
    ):
        write_dicom_ct(tmp_path / str(9 - n), volume, SeriesDescription=description)
    assert_are_the_breathing_ramps(read_series(tmp_path), 4)
    write_dicom_ct(tmp_path / "average", ramp_ct(), SeriesDescription="Average 0% - 90%")
    with refused("one breathing phase"):
        read_series(tmp_path)


def test_overlapping_segments_keep_their_names_and_voxels(tmp_path):
    grid = Grid.centred((12, 14, 16), 2)
    masks = {"CTV high": ball(grid, 8), "Œsophage": ball(grid, 6, (4, 0, 0))}
    structures = Structures({name: Volume(mask, grid) for name, mask in masks.items()})
    write_segmentation(tmp_path / "s.seg.nrrd", structures, grid)
    found = read_structures(tmp_path / "s.seg.nrrd")
    assert all(np.array_equal(found.find(name).values, mask) for name, mask in masks.items())


def test_a_flipped_mask_image_marks_the_same_place(tmp_path):
    grid = Grid.centred((12, 14, 16), 2, axes=np.diag([-1, -1, 1]))
    write_volume(tmp_path / "mask.nii.gz", Volume(ball(grid, 5, (4, -2, 2)), grid))
    assert centroid_mm(read_structures(tmp_path / "mask.nii.gz").find("CTV")) == pytest.approx((4, -2, 2))


@pytest.mark.parametrize("name", ["ct.nrrd", "ct.nii.gz", "ct.nii", "ct.mha", "dose.dcm"])
def test_truncated_and_missing_files_are_refused(tmp_path, name):
    path, grid = tmp_path / name, Grid.centred((30,) * 3, 1)
    with refused("does not exist"):
        read_volume(path)
    write_volume(path, Dose(np.random.default_rng(0).random(grid.shape, np.float32), grid))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with refused(name):
        read_volume(path)
