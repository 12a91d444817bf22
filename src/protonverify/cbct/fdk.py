"""Filtered back projection (Feldkamp, Davis and Kress) for a full circle, centred or half-fan."""

import numpy as np
from scipy import fft, linalg

from protonverify.cbct.geometry import Geometry
from protonverify.cbct.projector import Projector
from protonverify.core.grid import Array, Grid
from protonverify.core.sampling import as_floats


def fdk(
    line_integrals: Array,
    geometry: Geometry,
    grid: Grid,
    frames: int = 1,
    blend: tuple[Array, Array, Array] | None = None,
) -> Array:
    """Attenuation per mm. With several frames each holds its views' share, and their sum is the image."""
    source_mm, detector_mm, (du, dv) = (
        geometry.source_isocentre_mm,
        geometry.source_detector_mm,
        geometry.pixel_mm,
    )
    # The filter spreads a half-fan view onto the side with no detector, and that part must be projected too.
    # Repeating the end rows fills the slices that some views miss.
    offset = round(geometry.u_mm[[0, -1]].sum() / du)
    columns = (max(offset, 0), max(-offset, 0))
    rows = int(2.5 * geometry.field_radius_mm / source_mm * np.abs(geometry.v_mm).max() / dv) + 4
    wide = geometry.padded(columns, rows)

    nyquist_per_pixel = min(0.5, 0.5 * du * source_mm / detector_mm / grid.spacing_mm[1])
    ramp = _ramp_matrix(wide.pixels[0], nyquist_per_pixel)[columns[0] : columns[0] + geometry.pixels[0]]
    cosine = detector_mm / np.sqrt(detector_mm**2 + geometry.u_mm**2 + geometry.v_mm[:, None] ** 2)
    filtered = (line_integrals * as_floats(cosine * geometry.redundancy_weights())) @ ramp
    filtered *= as_floats(geometry.angular_widths_rad() / 2 * source_mm / detector_mm / du)[:, None, None]
    return Projector(wide, grid, frames, blend).back_project(
        np.pad(filtered, ((0, 0), (rows, rows), (0, 0)), "edge")
    )


def _ramp_matrix(count: int, nyquist_per_pixel: float) -> Array:
    """The ramp filter, built in space so that its mean is right, and rolled off for the voxel size."""
    distance = np.abs(fft.fftfreq(2 * count, 1 / (2 * count)).round())
    taps = np.where(distance == 0, 0.25, -(distance % 2) / (np.pi * np.maximum(distance, 1)) ** 2)
    window = np.cos(np.pi / 2 * np.minimum(fft.rfftfreq(2 * count) / (1.6 * nyquist_per_pixel), 1))
    return as_floats(linalg.toeplitz(fft.irfft(fft.rfft(taps) * window)[:count]))
