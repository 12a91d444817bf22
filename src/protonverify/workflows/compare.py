"""Two doses side by side: their figures, maps and curves."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from protonverify.core.patient import same_patient
from protonverify.core.structures import Structures
from protonverify.core.volume import Dose
from protonverify.io.tables import write_columns
from protonverify.io.volumes import write_volume
from protonverify.metrics.agreement import DoseAgreement, compare_doses
from protonverify.metrics.dvh import DoseVolumeHistogram
from protonverify.metrics.gamma import GammaCriterion
from protonverify.metrics.profiles import dose_profiles

DVH_POINTS = 200
ROLES = ("reference", "evaluated")


@dataclass(frozen=True)
class ComparisonSettings:
    gamma: GammaCriterion = field(default_factory=GammaCriterion)
    normalise: bool = False  # each dose to a maximum of 1
    levels: tuple[float, ...] = ()  # doses for which each structure's volume is reported


Histograms: TypeAlias = dict[str, list[DoseVolumeHistogram]]  # of each structure, in the order of ROLES


def histograms_of(doses: Sequence[Dose], structures: Sequence[Structures]) -> Histograms:
    """Each dose in its own structures, for those that all have."""
    return {
        name: [DoseVolumeHistogram.of(d, one.masks[name]) for d, one in zip(doses, structures, strict=True)]
        for name in structures[0].masks
        if all(name in one.masks and (one.masks[name].values >= 0.5).any() for one in structures)
    }


def summaries(histograms: Histograms, levels: tuple[float, ...] = ()) -> dict[str, Any]:
    return {
        name: {role: histogram.summary(levels) for role, histogram in zip(ROLES, pair, strict=True)}
        for name, pair in histograms.items()
    }


@dataclass(frozen=True, eq=False)
class Comparison:
    agreement: DoseAgreement
    histograms: Histograms
    levels: tuple[float, ...]

    @classmethod
    def of(
        cls,
        reference: Dose,
        evaluated: Dose,
        settings: ComparisonSettings,
        structures: Structures,
        reference_structures: Structures | None = None,
    ) -> "Comparison":
        """`reference_structures` are for a reference dose that lies on another anatomy."""
        same_patient(
            {"structures": structures.patient, "reference dose": reference.patient, "dose": evaluated.patient}
        )
        agreement = compare_doses(reference, evaluated, settings.gamma, settings.normalise)
        histograms = histograms_of(
            (agreement.reference, agreement.evaluated), (reference_structures or structures, structures)
        )
        return cls(agreement, histograms, settings.levels)

    def structure_doses(self) -> dict[str, Any]:
        return summaries(self.histograms, self.levels)

    @property
    def metrics(self) -> dict[str, Any]:
        return {"dose": self.agreement.metrics, "structures": self.structure_doses()}

    @property
    def gamma_title(self) -> str:
        return f"{self.agreement.caption.partition(':')[0]}, % passing"

    def save_with_doses(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        write_volume(folder / "dose.nrrd", self.agreement.evaluated)
        write_volume(folder / "reference_dose.nrrd", self.agreement.reference)
        self.save(folder)

    def save(self, folder: Path) -> None:
        agreement = self.agreement
        gamma, reference, evaluated = agreement.gamma, agreement.reference, agreement.evaluated
        write_volume(folder / "gamma.nrrd", replace(gamma, values=np.nan_to_num(gamma.values, nan=-1)))
        write_volume(folder / "difference.nrrd", agreement.difference_percent())
        write_columns(
            folder / "profiles.csv", dose_profiles(dict(zip(ROLES, (reference, evaluated), strict=True)))
        )
        doses = np.linspace(0, 1.02 * max(reference.values.max(), evaluated.values.max()), DVH_POINTS)
        curves = {
            f"{role}: {name}": histogram.percent_receiving(doses)
            for name, pair in self.histograms.items()
            if all(one.is_whole for one in pair)
            for role, histogram in zip(ROLES, pair, strict=True)
        }
        write_columns(folder / "dvh.csv", {"dose": doses, **curves})
