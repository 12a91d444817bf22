"""Doses of parts and variants of one plan, with the random numbers and the noise of the whole."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from protonverify.core.errors import require_between
from protonverify.core.grid import Array, vector
from protonverify.core.plan import Plan
from protonverify.core.progress import track
from protonverify.core.structures import Structures
from protonverify.core.volume import PROTON_RBE, Dose, DoseKind, Volume
from protonverify.dose.matter import without_surroundings
from protonverify.dose.paths import crossing_percent
from protonverify.metrics.dvh import DoseVolumeHistogram
from protonverify.workflows.dose import DoseCalculator

_DIRECTIONS = {"left": 0, "posterior": 1, "superior": 2}


@dataclass(eq=False)
class PlanCalculator(DoseCalculator):
    """Calculate the whole plan first, since that settles the number of histories."""

    outlined: Structures = field(default_factory=lambda: Structures({}))  # widened to each CT's own body

    @property
    def engine(self) -> dict[str, Any]:
        return super().engine | {"outline": self.outlined.with_role("outline")}

    def matter_of(self, ct: Volume | None) -> Volume:
        return super().matter_of(ct and without_surroundings(ct, self.outlined))

    def protons(self, plan: Plan) -> list[Array]:
        return [self._model.protons_in(beam, plan) for beam in plan.beams]

    @property
    def to_course(self) -> float:
        """The factor from its doses to the RBE-weighted dose of the whole course."""
        settings = self.settings
        return (self.plan.fractions if settings.per_fraction else 1) * (
            PROTON_RBE if settings.physical else 1
        )

    def as_fraction(self, dose: Dose) -> Dose:
        values = dose.values * (self.to_course / self.plan.fractions)
        return replace(dose, values=values, kind=DoseKind("rbe", "fraction", "gy"))

    def require_fit(self, ct: Volume) -> None:
        self.matter_of(ct)
        self.protons(self.plan)

    def crossings(self, ct: Volume, regions: dict[str, Volume]) -> list[dict[str, float]]:
        """For each beam, the percent of its meterset that crosses each region."""
        matter = self.matter_of(ct)
        return [
            {name: crossing_percent(beam, matter, region, self._model) for name, region in regions.items()}
            for beam in self.plan.beams
        ]

    def _with_share_of_histories(self, whole: "PlanCalculator", share: float) -> "PlanCalculator":
        self._sampling.histories = whole._sampling.histories and max(
            int(share * whole._sampling.histories), 1
        )
        return self

    def of_part(self, part: Plan, number: int) -> "PlanCalculator":
        """Each part has other random numbers, so that the noise of their sum is that of the whole."""
        seed = int(np.random.default_rng([self.settings.seed, number]).integers(2**31))
        share = sum(map(np.sum, self.protons(part))) / sum(map(np.sum, self.protons(self.plan)))
        other = replace(self, plan=part, settings=replace(self.settings, seed=seed))
        return other._with_share_of_histories(self, share)

    def of_scenario(self, patient_shift_mm: Array, stopping_factor: float) -> "PlanCalculator":
        beams = tuple(
            replace(beam, isocentre_mm=vector(beam.isocentre_mm - patient_shift_mm))
            for beam in self.plan.beams
        )
        calibration = self.site.calibration
        scaled = tuple(stopping_factor * value for value in calibration.relative_stopping_power)
        materials = {
            name: replace(one, stopping_power=one.stopping_power and one.stopping_power * stopping_factor)
            for name, one in self.structures.materials.items()
        }
        other = replace(
            self,
            plan=replace(self.plan, beams=beams),
            site=replace(self.site, calibration=replace(calibration, relative_stopping_power=scaled)),
            structures=replace(self.structures, materials=materials),
        )
        return other._with_share_of_histories(self, 1)


@dataclass(frozen=True)
class ScenarioSettings:
    setup_mm: float = 5.0
    range_percent: float = 3.0

    def __post_init__(self) -> None:
        require_between("The scenarios' set-up error in mm", self.setup_mm, 0, 20)
        require_between("The scenarios' range error in percent", self.range_percent, 0, 20)


@dataclass(frozen=True, eq=False)
class Scenarios:
    histograms: dict[str, dict[str, DoseVolumeHistogram]]  # by scenario, then by structure
    minimum: Dose  # voxel by voxel
    target_minimum: DoseVolumeHistogram

    @classmethod
    def of(
        cls,
        calculator: PlanCalculator,
        ct: Volume,
        nominal: Dose,
        structures: Structures,
        target: str,
        errors: ScenarioSettings,
    ) -> "Scenarios":
        """The patient is shifted both ways along each axis, each time with more and less stopping power."""
        lowest, histograms = nominal.values.copy(), {}
        for direction, way, sign in track("Scenarios", list(product(_DIRECTIONS, (1, -1), (1, -1)))):
            shift_mm, percent = way * errors.setup_mm, sign * errors.range_percent
            scenario = calculator.of_scenario(shift_mm * np.eye(3)[_DIRECTIONS[direction]], 1 + percent / 100)
            dose = scenario.dose_on(ct, nominal.grid)
            np.minimum(lowest, dose.values, out=lowest)
            histograms[f"{direction} {shift_mm:+g} mm, stopping power {percent:+g}%"] = {
                name: DoseVolumeHistogram.of(dose, mask) for name, mask in structures.masks.items()
            }
        minimum = nominal.with_values(lowest)
        return cls(histograms, minimum, DoseVolumeHistogram.of(minimum, structures.masks[target]))
