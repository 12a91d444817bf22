"""CTs, doses, series and structures from whichever format they come in.

Volumes are returned with their axes flipped and swapped to lie as near to L, P, S as they can.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from protonverify.core.errors import InputError
from protonverify.core.grid import Grid
from protonverify.core.sampling import AnyVolume, resample
from protonverify.core.structures import UNNAMED, Structures
from protonverify.core.volume import AIR_HU, Dose, PhaseSeries, Volume
from protonverify.io.dicom_ct import read_dicom_ct, read_dicom_series
from protonverify.io.images import is_image, read_image, read_layers, write_image, write_layers
from protonverify.io.rtdose import read_rtdose, write_rtdose
from protonverify.io.rtstruct import read_rtstruct


def reoriented(volume: AnyVolume) -> AnyVolume:
    grid = volume.grid
    _, order = linear_sum_assignment(np.abs(grid.axes.T), maximize=True)
    signs = np.where(grid.axes[order, range(3)] < 0, -1, 1)
    values = volume.values.transpose(2 - order[::-1])[tuple(slice(None, None, sign) for sign in signs[::-1])]
    axes = grid.axes[order] * signs[:, None] + 0.0
    turned = Grid.centred(values.shape, np.array(grid.spacing_mm)[order], grid.centre_mm, axes)
    return replace(volume, values=np.ascontiguousarray(values), grid=turned)


def read_volume(path: Path) -> Volume:
    """Any single volume, in its real units."""
    if path.is_dir():
        return reoriented(read_dicom_ct(path))
    return reoriented(read_image(path) if is_image(path) else read_rtdose(path))


def _as_ct(volume: Volume, path: Path) -> Volume:
    """Upright, and with padding and other values below air raised to air."""
    low, high = volume.values.min(), volume.values.max()
    # A uniform phantom has no air, so its lack says little unless the values also span a CT's range.
    offset_scale = low > -200 and np.median(volume.values[volume.values >= volume.values.mean()]) > 800
    if isinstance(volume, Dose) or offset_scale or (0 < high - low < 20 and low > -200):
        raise InputError(
            f"{path} holds values from {low:g} to {high:g}; expected a CT in HU, with air at -1000."
        )
    ct = volume.with_values(np.maximum(volume.values, AIR_HU, dtype=np.float32))
    if np.allclose(ct.grid.axes, np.eye(3), atol=1e-5):
        return ct
    return resample(ct, ct.grid.upright(ct.grid.spacing_mm), AIR_HU)


def read_ct(path: Path) -> Volume:
    return _as_ct(read_volume(path), path)


def read_dose(path: Path) -> Dose:
    volume = read_volume(path)
    if volume.values.min() < -0.5 * volume.values.max() or volume.values.min() <= AIR_HU / 2:
        raise InputError(f"{path} holds values down to {volume.values.min():g}; expected a dose.")
    return volume if isinstance(volume, Dose) else Dose(volume.values, volume.grid, volume.patient)


def write_volume(path: Path, volume: Volume, plan_uid: str = "") -> None:
    if isinstance(volume, Dose) and path.suffix.lower() == ".dcm":
        write_rtdose(path, volume, plan_uid)
    else:
        write_image(path, volume)


def _phase_files(folder: Path) -> list[tuple[float, Path]]:
    matches = ((re.match(r"phase_(\d+)\.", path.name, re.IGNORECASE), path) for path in folder.iterdir())
    return sorted((int(match[1]) / 100, path) for match, path in matches if match and is_image(path))


def read_series(path: Path) -> PhaseSeries:
    """A 4D-CT, or one CT as its exhale phase."""
    if not path.is_dir():
        layers, grid, _ = read_layers(path)
        series = PhaseSeries.evenly_spaced([Volume(layer, grid) for layer in layers])
    elif files := _phase_files(path):
        series = PhaseSeries(tuple(read_image(file) for _, file in files), tuple(phase for phase, _ in files))
        even = PhaseSeries.evenly_spaced(list(series.volumes))
        series = even if even.names == series.names else series  # phase_17 of six is exactly 1/6
    else:
        series = read_dicom_series(path)
    return replace(series, volumes=tuple(_as_ct(reoriented(volume), path) for volume in series.volumes))


def write_series(folder: Path, series: PhaseSeries) -> None:
    """Each phase and their average, in whole HU."""
    folder.mkdir(exist_ok=True)
    for name, volume in series.with_average().items():
        write_image(
            folder / f"{name}.nrrd",
            volume.with_values(np.rint(volume.values.clip(max=32767)).astype(np.int16)),
        )


def read_structures(path: Path) -> Structures:
    """RTSTRUCT, a Slicer segmentation, a label image (names 1, 2, ...) or one mask."""
    if not is_image(path):
        return read_rtstruct(path)
    layers, grid, header = read_layers(path)
    masks = {}
    for key in (key.removesuffix("Name") for key in header if re.fullmatch(r"Segment\d+_Name", key)):
        layer = layers[int(header.get(f"{key}Layer", 0))]
        name = header[f"{key}Name"]
        masks[name if name not in masks else f"{name} ({key[:-1]})"] = layer == int(
            header.get(f"{key}LabelValue", 1)
        )
    if not masks:
        labels = np.unique(layers[layers != 0])
        if len(layers) > 1 or len(labels) > 255 or (labels < 0).any():
            raise InputError(f"{path} is neither a segmentation nor a mask or label image.")
        masks = {f"{label:g}" if len(labels) > 1 else UNNAMED: layers[0] == label for label in labels}
    return Structures({name: reoriented(Volume(mask, grid)) for name, mask in masks.items()})


def write_segmentation(path: Path, structures: Structures, grid: Grid) -> None:
    """A .seg.nrrd with a layer to a structure, so that they may overlap."""
    header = {}
    for n, name in enumerate(structures.masks):
        fields = {"ID": f"Segment_{n}", "Name": name, "Layer": str(n), "LabelValue": "1"}
        header.update({f"Segment{n}_{key}": value for key, value in fields.items()})
    layers = np.array([resample(mask, grid, 0).values >= 0.5 for mask in structures.masks.values()])
    write_layers(path, layers, grid, header, compress=True)
