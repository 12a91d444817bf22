"""Clinical goals, as a prescription words them."""

import re
from dataclasses import dataclass

import numpy as np

from protonverify.core.errors import InputError
from protonverify.metrics.dvh import DoseVolumeHistogram

_NUMBER = r"(\d+(?:[.,]\d+)?)"
_GOAL = re.compile(
    rf"(.+?)\s+(?:(D?mean)|([DV]){_NUMBER}\s*(cc|%|Gy)?)\s*([<>≤≥])=?\s*{_NUMBER}\s*(cc|%|Gy)", re.IGNORECASE
)
# The kind of point, the unit of its argument and that of its value.
_FORMS = {("mean", "", "gy"), ("d", "%", "gy"), ("d", "cc", "gy"), ("v", "gy", "%"), ("v", "gy", "cc")}


@dataclass(frozen=True)
class Goal:
    text: str
    structure: str
    form: tuple[str, str, str]
    argument: float
    at_most: bool
    limit: float

    @classmethod
    def parse(cls, text: str) -> "Goal":
        if match := _GOAL.fullmatch(text.strip()):
            structure, mean, kind, at, argument_unit, sign, bound, unit = match.groups("")
            kind = "mean" if mean else kind.lower()
            form = (kind, argument_unit.lower() or {"d": "%", "v": "gy", "mean": ""}[kind], unit.lower())
            argument, limit = (float(number.replace(",", ".") or 0) for number in (at, bound))
            if form in _FORMS and not (form[1] == "%" and argument > 100):
                return cls(text.strip(), structure, form, argument, sign in "<≤", limit)
        raise InputError(
            f"The goal '{text}' cannot be read. Write goals like 'Cord D0.03cc <= 45 Gy', "
            "'CTV D98% >= 57 Gy', 'Heart mean <= 10 Gy' or 'Lungs V20Gy <= 35 %'."
        )

    def value(self, histogram: DoseVolumeHistogram) -> float | None:
        """None if part of the structure lies where the dose is unknown."""
        if not histogram.is_whole:
            return None
        match self.form:
            case ("mean", _, _):
                return float(histogram.doses_gy.mean(dtype=float))
            case ("d", "%", _):
                return histogram.dose_to_percent(self.argument)
            case ("d", _, _):
                return histogram.dose_to_cc(self.argument)
        percent = float(histogram.percent_receiving(np.array(self.argument)))
        return percent if self.form[2] == "%" else percent / 100 * histogram.volume_cc
