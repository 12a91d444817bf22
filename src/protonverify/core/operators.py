"""Linear operators, and the least-squares solver that is written once against them."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from protonverify.core.grid import Array


class LinearOperator(Protocol):
    def forward(self, x: Array, /) -> Array: ...

    def adjoint(self, y: Array, /) -> Array: ...


def squared_norm(values: Array) -> float:
    """Summed row by row, since one single-precision sum over millions of terms loses digits."""
    rows = values.reshape(-1, values.shape[-1])
    return float(np.einsum("ij,ij->i", rows, rows).sum(dtype=np.float64))


def conjugate_gradient_steps(operator: LinearOperator, x: Array, residual: Array) -> Iterator[float]:
    """Minimise |y - A x|^2, given residual = y - A x. Each step updates both, and yields |residual|^2.

    The step length comes from a line search on the residual, so that it never grows, even where
    `adjoint` is only close to the transpose.
    """
    direction = np.zeros_like(x)
    previous = np.inf
    while True:
        gradient = operator.adjoint(residual)
        steepness = squared_norm(gradient)
        if steepness > 0:
            direction *= steepness / previous
            direction += gradient
            previous = steepness
            response = operator.forward(direction)
            step = float(np.einsum("...j,...j->...", response, residual).sum(dtype=np.float64))
            step /= squared_norm(response)
            x += np.multiply(direction, step, out=gradient)
            residual -= np.multiply(response, step, out=response)
        yield squared_norm(residual)
