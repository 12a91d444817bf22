"""Total-variation denoising, min |u - f|^2 / 2 + gamma TV(u), by projected gradient on the dual field p.

u = f + div p        p <- the nearest field to p + step grad u with |p| <= gamma
"""

import numpy as np
from numba import prange

from protonverify.core.grid import Array, Grid
from protonverify.core.simd import helper, kernel, signed


def denoise_space(volumes: Array, grid: Grid, gamma: float, iterations: int) -> None:
    """Each frame in place; gradients are per mm."""
    per_mm = 1 / np.array(grid.spacing_mm[::-1], np.float32)
    step = np.float32(0.9 / 8 * min(grid.spacing_mm) ** 2)
    # A border of zeros below each axis lets the divergence look one voxel back without a test.
    dual = np.empty((3, *np.add(grid.shape, 1)), np.float32)
    for volume in volumes:
        dual[:] = 0
        noisy = volume.copy()
        for _ in range(iterations):
            _ascend(volume, dual, per_mm, step, np.float32(gamma))
            _add_divergence(noisy, dual, per_mm, volume)


@kernel
def _ascend(u: Array, dual: Array, per_mm: Array, step: float, gamma: float) -> None:
    depth, height, width = u.shape
    for k in prange(depth):
        along = np.zeros(width, np.float32)
        for j in range(height):
            here, beside, above = u[k, j], u[k, min(j + 1, height - 1)], u[min(signed(k) + 1, depth - 1), j]
            for i in range(width - 1):
                along[i] = here[i + 1] - here[i]
            _ascend_row(
                here,
                above,
                beside,
                along,
                dual[0, k + 1, j + 1, 1:],
                dual[1, k + 1, j + 1, 1:],
                dual[2, k + 1, j + 1, 1:],
                per_mm,
                step,
                gamma,
            )


@helper
def _ascend_row(
    here: Array,
    above: Array,
    beside: Array,
    along: Array,
    p_k: Array,
    p_j: Array,
    p_i: Array,
    per_mm: Array,
    step: float,
    gamma: float,
) -> None:
    step_k, step_j, step_i = step * per_mm[0], step * per_mm[1], step * per_mm[2]
    for i in range(len(here)):
        new_k = p_k[i] + step_k * (above[i] - here[i])
        new_j = p_j[i] + step_j * (beside[i] - here[i])
        new_i = p_i[i] + step_i * along[i]
        shrink = gamma / max(np.sqrt(new_k * new_k + new_j * new_j + new_i * new_i), gamma)
        p_k[i], p_j[i], p_i[i] = shrink * new_k, shrink * new_j, shrink * new_i


@kernel
def _add_divergence(f: Array, dual: Array, per_mm: Array, u: Array) -> None:
    for k in prange(f.shape[0]):
        for j in range(f.shape[1]):
            for i in range(f.shape[2]):
                across_k = dual[0, k + 1, j + 1, i + 1] - dual[0, k, j + 1, i + 1]
                across_j = dual[1, k + 1, j + 1, i + 1] - dual[1, k + 1, j, i + 1]
                across_i = dual[2, k + 1, j + 1, i + 1] - dual[2, k + 1, j + 1, i]
                u[k, j, i] = f[k, j, i] + per_mm[0] * across_k + per_mm[1] * across_j + per_mm[2] * across_i


@kernel
def replace_by_time_correction(volumes: Array, gamma: float, iterations: int) -> None:
    """Overwrite [frame, k, j, i] with u - f for denoising around the cycle of frames."""
    frames, depth, height, width = volumes.shape
    step, bound = np.float32(0.45), np.float32(gamma)
    for k in prange(depth):
        dual, u = np.empty((frames, width), np.float32), np.empty((frames, width), np.float32)
        for j in range(height):
            dual.fill(0)
            for _ in range(iterations):
                for frame in range(frames):
                    before = (frame + frames - 1) % frames
                    for i in range(width):
                        u[frame, i] = volumes[frame, k, j, i] + dual[frame, i] - dual[before, i]
                for frame in range(frames):
                    after = (frame + 1) % frames
                    for i in range(width):
                        dual[frame, i] = min(
                            max(dual[frame, i] + step * (u[after, i] - u[frame, i]), -bound), bound
                        )
            for frame in range(frames):
                before = (frame + frames - 1) % frames
                for i in range(width):
                    volumes[frame, k, j, i] = dual[frame, i] - dual[before, i]
