"""The dose of the delivery that `verify` found, beside the plan's."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from protonverify.core.grid import Array, Grid, vector
from protonverify.core.progress import stage
from protonverify.core.structures import Structures
from protonverify.core.volume import PROTON_RBE, Dose, DoseKind
from protonverify.workflows.compare import Comparison, ComparisonSettings
from protonverify.workflows.delivery import BeamDoses, Delivery


@dataclass(frozen=True, eq=False)
class VerifiedDose:
    """Of one fraction, in the probe's box."""

    dose: Dose
    planned: Dose
    compared: (
        Dose  # without a baseline, at the plan's overall output: that is less certain than gamma's criterion
    )

    @classmethod
    def of(
        cls, findings: dict[str, Any], beams: BeamDoses, box: Grid, physical: bool = False
    ) -> "VerifiedDose":
        found = findings["beams"]
        delivery = Delivery(
            vector(findings["shift_mm"]), tuple(one["range_error_percent"] or 0 for one in found)
        )
        with stage("Recalculating the delivery"):
            planned_gy, beams_gy = beams.of(Delivery(), box).sum(axis=0), beams.of(delivery, box)
        kind, weighting = DoseKind("physical", "fraction", "gy"), 1.0
        if findings["dose_scale"] == "relative":
            kind, weighting = DoseKind(scale="relative"), 1 / float(planned_gy.max())
        elif not physical:
            kind, weighting = replace(kind, weighting="rbe"), PROTON_RBE

        def as_dose(values: Array) -> Dose:
            return Dose(np.float32(weighting) * values, box, beams.patient, kind, box, beams.noise_percent)

        def with_outputs(key: str) -> Dose:
            return as_dose(np.tensordot(np.array([one[key] for one in found], np.float32), beams_gy, 1))

        dose = with_outputs("balance" if kind.scale == "relative" else "output")
        unsure = findings["output_relative_to"] == "sensitivity"
        return cls(dose, as_dose(planned_gy), with_outputs("balance") if unsure else dose)

    def comparison(self, settings: ComparisonSettings, structures: Structures) -> Comparison:
        with stage("Comparing with the plan"):
            return Comparison.of(self.planned, self.compared, settings, structures)
