"""Dose to structures, for two doses side by side."""

from protonverify.core.patient import same_patient
from protonverify.core.structures import Structures
from protonverify.core.volume import Dose
from protonverify.metrics.dvh import DoseVolumeHistogram


def structure_doses(
    reference: Dose, evaluated: Dose, structures: Structures
) -> dict[str, dict[str, dict[str, float]]]:
    doses = {"reference": reference, "evaluated": evaluated}
    same_patient({"structures": structures.patient} | {f"{role} dose": doses[role].patient for role in doses})
    return {
        name: {role: DoseVolumeHistogram.of(dose, mask).summary() for role, dose in doses.items()}
        for name, mask in structures.masks.items()
        if (mask.values >= 0.5).any()
    }
