"""Logistic models of normal-tissue complication probability: NTCP = 1 / (1 + exp(-S))."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit

from protonverify.metrics.dvh import DoseVolumeHistogram

FUNCTIONS: dict[str, Callable[[float], Any]] = {
    "linear": float,
    "sqrt": np.sqrt,
    "ln": lambda value: np.log(max(value, 1e-9)),
}
QUANTITIES = ("mean_gy", "volume_cc")


@dataclass(frozen=True)
class Term:
    """coefficient x function(quantity of the structure that has the role)"""

    role: str
    quantity: str
    coefficient: float
    function: str = "linear"
    alpha_beta_gy: float = 0.0  # if set, each voxel's dose is first made equivalent in 2 Gy fractions


@dataclass(frozen=True)
class NtcpModel:
    source: str
    intercept: float
    terms: tuple[Term, ...] = ()
    factors: dict[str, float] = field(default_factory=dict)  # the coefficient of each clinical factor

    def missing(self, histograms: Mapping[str, Any], factors: Mapping[str, float]) -> list[str]:
        """The roles and factors that are needed and not given."""
        roles = [term.role for term in self.terms if term.role not in histograms]
        return [*dict.fromkeys(roles), *(name for name in self.factors if name not in factors)]

    def percent(
        self,
        histograms: Mapping[str, DoseVolumeHistogram],
        volumes_cc: Mapping[str, float],
        factors: Mapping[str, float],
        fractions: int,
    ) -> float:
        """`histograms` are by role, and of the whole course's RBE-weighted dose."""
        total = self.intercept + sum(weight * factors[name] for name, weight in self.factors.items())
        for term in self.terms:
            doses_gy = histograms[term.role].doses_gy
            if term.alpha_beta_gy:
                doses_gy = doses_gy * (doses_gy / fractions + term.alpha_beta_gy) / (2 + term.alpha_beta_gy)
            value = doses_gy.mean(dtype=float) if term.quantity == "mean_gy" else volumes_cc[term.role]
            total += term.coefficient * FUNCTIONS[term.function](value)
        return float(100 * expit(total))
