"""Deformable registration: coarse-to-fine Gauss-Newton on local contrast, with a diffusion prior.

    minimise  sum (moving(x + D(x)) - fixed(x))^2 + STIFFNESS |grad D|^2

Images are reduced to contrast against their surroundings, so lung that thins on inhaling still matches.
The field has one node to 2 x 2 x 2 voxels.
"""

from collections.abc import Sequence

import numpy as np
from numba import prange
from scipy.signal import correlate

from protonverify.core.errors import InputError
from protonverify.core.grid import Array, Grid
from protonverify.core.progress import track
from protonverify.core.sampling import blur, resample_averaging
from protonverify.core.simd import kernel, signed
from protonverify.core.structures import SKIN_HU
from protonverify.core.volume import Volume
from protonverify.motion.field import Field

REGISTRATION_VOXEL_MM = 3.0  # the finest that are compared
LEVELS = ((4, 8), (2, 6), (1, 4))  # voxel size as a multiple of the finest, and iterations
STIFFNESS = 1.0
CONTRAST_FLOOR_HU = 40.0
RELAXATION_SWEEPS = 20


class Pyramid:
    """An upright image prepared for registration."""

    def __init__(self, image: Volume, region: Grid) -> None:
        """`region` is upright, and has the finest voxels that are to be compared."""
        self.levels: list[Volume] = []
        for factor, _ in LEVELS[::-1]:
            nodes = region.with_spacing(2 * factor * np.array(region.spacing_mm))
            image = resample_averaging(image, nodes.with_spacing(np.array(nodes.spacing_mm) / 2), None)
            self.levels.insert(0, image.with_values(_contrast(image.values)))


def _contrast(hu: Array) -> Array:
    smooth = blur(hu, 0.7)
    detail = smooth - blur(smooth, 2.5)
    return detail / np.sqrt(blur(detail**2, 2.5) + CONTRAST_FLOOR_HU**2)


def offset_mm(fixed: Volume, moving: Volume) -> Array:
    """The shift, however large, that lays the moving upright image on the fixed one to within a few mm."""
    first, second = (resample_averaging(one, one.grid.with_spacing(5), None) for one in (fixed, moving))
    likeness = correlate(_contrast(first.values), _contrast(second.values), method="fft")
    voxels = np.array(np.unravel_index(likeness.argmax(), likeness.shape))[::-1] - (second.grid.size - 1)
    return first.grid.to_patient(voxels) - second.grid.origin_mm


def register_onto(fixed: Sequence[Volume], moving: Volume, stage: str = "Registering phases") -> list[Field]:
    """The fields that warp one upright image onto each of the others."""
    coarse = resample_averaging(moving, moving.grid.with_spacing(8), None)
    if coarse.values.max() <= SKIN_HU:
        raise InputError("A CT that is to be registered holds nothing but air.")
    voxel_mm = max(REGISTRATION_VOXEL_MM, min(moving.grid.spacing_mm))
    region = Grid.covering(coarse.grid.points_mm(coarse.values > SKIN_HU), voxel_mm, (16, 16, 4))
    pyramid = Pyramid(moving, region)
    return [
        Field.zero(region.with_spacing(2 * voxel_mm))
        if volume is moving
        else register(Pyramid(volume, region), pyramid)
        for volume in track(stage, fixed)
    ]


def register(fixed: Pyramid, moving: Pyramid) -> Field:
    """The field that warps the moving image onto the fixed one."""
    field = Field.zero(fixed.levels[0].grid)
    for (_, iterations), target, source in zip(LEVELS, fixed.levels, moving.levels, strict=True):
        voxel_mm = np.array(target.grid.spacing_mm, np.float32)
        field = field.on(target.grid.with_spacing(2 * voxel_mm))
        for _ in range(iterations):
            shift_voxels = field.shift_mm / voxel_mm[:, None, None, None]
            equations = _normal_equations(target.values, field.warp(source).values, shift_voxels)
            for sweep in range(2 * RELAXATION_SWEEPS):
                _relax(equations, shift_voxels, STIFFNESS, sweep % 2)
            field.shift_mm[:] = shift_voxels * voxel_mm[:, None, None, None]
    return field


@kernel
def _normal_equations(fixed: Array, warped: Array, shift: Array) -> Array:
    """For each node, [H | H D + b] with H = sum g g' and b = sum g (fixed - warped), g being the gradient."""
    depth, height, width = fixed.shape
    equations = np.zeros((depth // 2, height // 2, width // 2, 3, 4), np.float32)
    for node_k in prange(depth // 2):
        gradient = np.empty(4, np.float32)
        for k in range(max(2 * signed(node_k), 1), min(2 * signed(node_k) + 2, depth - 1)):
            for j in range(1, height - 1):
                for i in range(1, width - 1):
                    gradient[0] = (
                        fixed[k, j, i + 1] - fixed[k, j, i - 1] + warped[k, j, i + 1] - warped[k, j, i - 1]
                    ) / 4
                    gradient[1] = (
                        fixed[k, j + 1, i] - fixed[k, j - 1, i] + warped[k, j + 1, i] - warped[k, j - 1, i]
                    ) / 4
                    gradient[2] = (
                        fixed[k + 1, j, i] - fixed[k - 1, j, i] + warped[k + 1, j, i] - warped[k - 1, j, i]
                    ) / 4
                    gradient[3] = fixed[k, j, i] - warped[k, j, i]
                    for axis in range(3):
                        gradient[3] += gradient[axis] * shift[axis, node_k, j // 2, i // 2]
                    for row in range(3):
                        for column in range(4):
                            equations[node_k, j // 2, i // 2, row, column] += gradient[row] * gradient[column]
    return equations


@kernel
def _relax(equations: Array, shift: Array, stiffness: float, colour: int) -> None:
    """Half a red-black sweep of over-relaxed Gauss-Seidel, so the result is the same at any thread count."""
    _, depth, height, width = shift.shape
    coupling = np.float32(stiffness / 6)
    for plane in prange(depth):
        k = signed(plane)
        below, above = max(k - 1, 0), min(k + 1, depth - 1)
        for j in range(height):
            front, behind = max(j - 1, 0), min(j + 1, height - 1)
            for axis in range(3):
                part = shift[axis]
                for i in range((k + j + colour) % 2, width, 2):
                    around = part[below, j, i] + part[above, j, i] + part[k, front, i] + part[k, behind, i]
                    around += part[k, j, max(i - 1, 0)] + part[k, j, min(i + 1, width - 1)]
                    pull = equations[k, j, i, axis, 3] + coupling * (around - np.float32(6) * part[k, j, i])
                    for other in range(3):
                        pull -= equations[k, j, i, axis, other] * shift[other, k, j, i]
                    part[k, j, i] += (
                        np.float32(1.7) * pull / (equations[k, j, i, axis, axis] + np.float32(6) * coupling)
                    )
