"""A one-minute cone-beam scan of a breathing patient, with beam hardening, scatter and noise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d

from protonverify.cbct.geometry import WATER_PER_MM, Geometry, Scan, axial_first, to_attenuation
from protonverify.cbct.projector import Projector
from protonverify.core.grid import Array, Grid
from protonverify.core.progress import track
from protonverify.core.sampling import as_floats
from protonverify.core.volume import EXHALE_PHASE, Volume
from protonverify.motion.breathing import depth_at_phase, irregular_breathing, phase_at_depth

DEPTH_LEVELS = 9
SCATTER_WIDTH_MM = 70.0
BONE_FROM_HU = 100.0

# A filtered 110 kV spectrum at 40, 50, 60, 80 and 100 keV, and attenuation relative to that at 65 keV.
SPECTRUM = np.array([0.14, 0.24, 0.30, 0.24, 0.08], np.float32)
WATER_BY_ENERGY = np.array([1.35, 1.14, 1.03, 0.92, 0.86], np.float32)
BONE_BY_ENERGY = np.array([2.34, 1.49, 1.10, 0.78, 0.65], np.float32)


@dataclass(frozen=True)
class Exposure:
    duration_s: float = 70.0
    photons_per_mm2: float = 5e4  # at the detector in one view, with nothing in the beam
    scatter: float = 0.09  # scattered intensity over the smoothed product of transmission and line integral


def simulate_scan(
    anatomy: Callable[[float, float, Grid], Volume],
    extent: Grid,
    geometry: Geometry,
    exposure: Exposure,
    rng: np.random.Generator,
) -> Scan:
    """`anatomy(phase, amplitude, grid)` gives HU; it is projected from voxels of the size of `extent`'s."""
    times_s = np.linspace(0, exposure.duration_s, len(geometry.gantry_deg))
    phase, amplitude = irregular_breathing(times_s, rng)
    depth = amplitude * depth_at_phase(phase)
    corners_mm = extent.corners_mm
    corners_mm[:, 2] = np.clip(corners_mm[:, 2], *geometry.axial_span_mm(geometry.field_radius_mm))
    grid = axial_first(Grid.covering(corners_mm, extent.spacing_mm))

    # Each view blends the anatomy at the two nearest depths of breath, breathing in or out as it was.
    total = np.empty((len(times_s), *geometry.shape), np.float32)
    level_step = depth.max() / (DEPTH_LEVELS - 1) * 1.0001
    level, weight = np.divmod(depth / level_step, 1)
    pair = np.empty((2, *grid.shape), np.float32)
    for inhaling, n in track(
        "Simulating the scan", [(way, n) for way in (False, True) for n in range(DEPTH_LEVELS)]
    ):
        state = anatomy(phase_at_depth(min(n * level_step, 1), inhaling), max(n * level_step, 1), grid)
        pair[n % 2] = to_attenuation(state.values)
        views = np.flatnonzero((level == n - 1) & ((phase > EXHALE_PHASE) == inhaling))
        blend = (np.full(len(views), (n - 1) % 2), np.full(len(views), n % 2), weight[views])
        total[views] = Projector(geometry.of_views(views), grid, 2, blend).forward(pair)

    bone_hu = np.maximum(anatomy(0.25, 1, grid).values - BONE_FROM_HU, 0)  # bones hardly move
    bone = Projector(geometry, grid).forward(bone_hu * (WATER_PER_MM / 1000))
    trace = depth + rng.normal(0, 0.01, len(depth))
    return Scan(detect(total, bone, geometry, exposure, rng), geometry, times_s, trace)


def detect(
    total: Array, bone: Array, geometry: Geometry, exposure: Exposure, rng: np.random.Generator
) -> Array:
    """What the panel measures, as line integrals, given the ideal ones and the part of them due to bone."""
    photons = np.float32(exposure.photons_per_mm2 * np.prod(geometry.pixel_mm))
    along_u, along_v = (
        as_floats(gaussian_filter1d(np.eye(count), SCATTER_WIDTH_MM / mm, mode="reflect"))
        for count, mm in zip(geometry.pixels, geometry.pixel_mm, strict=True)
    )
    measured = np.empty_like(total)
    for view, (everything, mineral) in enumerate(zip(total, bone, strict=True)):
        by_energy = (
            WATER_BY_ENERGY[:, None, None] * (everything - mineral) + BONE_BY_ENERGY[:, None, None] * mineral
        )
        primary = np.einsum("e,evu->vu", SPECTRUM, np.exp(-by_energy))
        counts = photons * (primary + exposure.scatter * (along_v @ (primary * everything) @ along_u))
        # Scatter keeps the counts high enough for Poisson noise to be Gaussian.
        counts += np.sqrt(counts) * rng.standard_normal(counts.shape, np.float32)
        measured[view] = np.log(photons / np.maximum(counts, 1))
    return measured
