"""Registering recorded signals onto predicted ones.

A patient or probe that lies a millimetre off, or sound that is 1% faster than assumed, puts the echoes of
tissue edges out of phase. To a good approximation all of these only shift, tilt and stretch the record.
"""

from dataclasses import dataclass, field

import numpy as np

from protonverify.acoustics.long_waves import SIGNAL_RATE_HZ, Listener
from protonverify.acoustics.probe import Footprint, interpolation
from protonverify.acoustics.solver import BACKGROUND_SPEED_M_S
from protonverify.core.grid import Array, Grid
from protonverify.core.operators import squared_norm
from protonverify.core.sampling import as_floats, sample_points
from protonverify.core.volume import Volume

# Shifts along a row, down a column and in depth, in mm; the depth's slopes along both; its stretch.
USUAL_SIZES = np.array([1.2, 1.2, 1.2, 0.012, 0.012, 0.012])
RIGID_FROM_MM = 1.9
INDEPENDENT_VALUES = 400  # how many the misfit counts for, against those sizes


@dataclass(frozen=True, eq=False)
class Alignment:
    listener: Listener
    values: Array = field(default_factory=lambda: np.zeros(len(USUAL_SIZES)))

    @property
    def offset_mm(self) -> Array:
        """Where the anatomy appears to be minus where the CT has it, along the probe's axes."""
        return self.values[:3]

    @property
    def map_error_mm(self) -> Array:
        """The part of the offset that is put down to the tissue map, which may well be a millimetre off.

        A larger offset means that the patient or the probe lies elsewhere, and dose is then placed relative
        to the anatomy: a patient who has slid under the beams must not pass.
        """
        return self.offset_mm * np.exp(-((np.linalg.norm(self.offset_mm) / RIGID_FROM_MM) ** 4))

    @property
    def _grid(self) -> Grid:
        """The signals' own: depth that sound has covered, then along a row, then down a column."""
        probe, (down_mm, along_mm) = self.listener.probe, self.listener.probe.offsets_mm
        spacing_mm = (1000 * BACKGROUND_SPEED_M_S / SIGNAL_RATE_HZ, probe.pitch_mm, probe.pitch_mm)
        return Grid.create(
            (*probe.elements, len(self.listener.times_s)), spacing_mm, (0, along_mm[0], down_mm[0])
        )

    def applied(self, signals: Array) -> Array:
        grid, (along, down, deeper, slope_along, slope_down, stretch) = self._grid, self.values.tolist()
        depth, x, y = grid.coordinates_mm()
        rows, columns = (
            interpolation(np.arange(count) + shift_mm / self.listener.probe.pitch_mm, count)
            for count, shift_mm in zip(grid.shape, (down, along), strict=False)
        )
        shifted = Volume(Footprint((), rows, columns).forward(signals).reshape(grid.shape), grid)
        later = depth * (1 + stretch) + deeper + slope_along * x + slope_down * y
        return sample_points(shifted, np.stack(np.broadcast_arrays(later, x, y), axis=-1), None).reshape(
            signals.shape
        )

    def derivatives(self, signals: Array) -> Array:
        """Of aligned signals, by each of the values."""
        grid = self._grid
        depth, x, y = grid.coordinates_mm()
        down, along, deeper = np.gradient(signals.reshape(grid.shape), *grid.spacing_mm[::-1])
        return as_floats([along, down, deeper, deeper * x, deeper * y, deeper * depth]).reshape(
            -1, *signals.shape
        )

    def improved(self, signals: Array, predicted: Array, weighting: Array, steps: int = 3) -> "Alignment":
        """By Gauss-Newton steps towards weighted spectra, whose scale is free."""
        alignment, unit = self, predicted.ravel() / np.sqrt(squared_norm(predicted))
        for _ in range(steps):
            aligned = alignment.applied(signals)
            spectra = (aligned @ weighting).ravel()
            misfit = (spectra @ unit) * unit - spectra
            columns = (alignment.derivatives(aligned) @ weighting).reshape(len(USUAL_SIZES), -1)
            prior = np.diag(squared_norm(misfit) / INDEPENDENT_VALUES / USUAL_SIZES**2)
            step = np.linalg.solve(columns @ columns.T + prior, columns @ misfit - prior @ alignment.values)
            alignment = Alignment(self.listener, alignment.values + step)
        return alignment
