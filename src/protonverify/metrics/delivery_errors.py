"""The errors of delivery that a dose shows, whatever it was measured with."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize

from protonverify.core.grid import Array
from protonverify.core.sampling import resample
from protonverify.core.volume import Volume


def errors_in_dose(dose: Volume, planned: Sequence[Volume], directions: Array) -> tuple[Array, Array, Array]:
    """The shift in mm, and each beam's range error in mm and its share of the output.

    The planned dose of each beam is moved until their sum fits: all alike across the beams, whose unit
    vectors are `directions`, and each on its own along itself.
    """
    count = len(planned)

    def moved(values: Array) -> tuple[Array, Array]:
        moves_mm = values[:3] + (values[3:] - directions @ values[:3])[:, None] * directions
        beams = [
            resample(one.shifted(mm), dose.grid, None).values.ravel()
            for one, mm in zip(planned, moves_mm, strict=True)
        ]
        columns = np.array(beams, float).T
        return columns, optimize.nnls(columns.T @ columns, columns.T @ dose.values.ravel())[0]

    def residuals(values: Array) -> Array:
        # The last part settles what the dose leaves open, such as the range of a beam that is off.
        return np.append(np.matmul(*moved(values)) - dose.values.ravel(), 1e-2 * dose.values.max() * values)

    def slopes(values: Array) -> Array:
        return optimize.approx_fprime(values, residuals, 0.3)

    values = optimize.least_squares(residuals, np.zeros(3 + count), slopes, ftol=1e-3).x
    outputs = moved(values)[1]
    return values[:3], values[3:], outputs / outputs.mean()
