"""Where a scanner's image holds measurements. What is padded there would otherwise pass for air."""

import numpy as np
from scipy import ndimage

from protonverify.core.grid import Array, Grid
from protonverify.core.structures import index_spans
from protonverify.core.volume import AIR_HU, Volume

FILLED_SHARE = 0.95  # of its circle; a body in exact air fills less
RIM_MM = 4.0  # into which resampling mixes the padding


def scanned_field(image: Volume, is_cbct: bool = True) -> Array:
    """A cylinder, of any size in a CBCT. A synthetic CT's exact air could make a round body look like one."""
    grid, stated = image.grid, image.values > AIR_HU
    x, y, _ = Grid.centred(grid.shape, grid.spacing_mm).coordinates_mm()
    circle = np.hypot(x, y)[0] <= grid.extent_mm[:2].max() / 2
    across = circle | (stated[:, ~circle].mean() > 0.02)
    slices = stated.any(axis=(1, 2))
    if is_cbct and slices.any():
        xs, ys = (at.ravel()[span] for at, span in zip((x, y), index_spans(stated), strict=False))
        from_axis_mm = np.hypot(x - xs.mean(), y - ys.mean())[0]
        radius_mm = max(np.ptp(xs), np.ptp(ys)) / 2
        inside, shadow = from_axis_mm <= radius_mm, ndimage.binary_fill_holes(stated.any(axis=0))
        if shadow[inside].mean() > FILLED_SHARE and shadow[~inside].sum() < (1 - FILLED_SHARE) * inside.sum():
            across = from_axis_mm <= radius_mm - RIM_MM
            # At its ends the cone narrows.
            slices = stated[:, inside & (from_axis_mm > 0.9 * radius_mm)].any(axis=1)
    rim = int(np.ceil(RIM_MM / grid.spacing_mm[2]))
    return ndimage.binary_erosion(slices, iterations=rim, border_value=1)[:, None, None] & across
