"""Making a plan on a CT, and calculating a plan's dose on one."""

from dataclasses import dataclass, replace

from protonverify.core.errors import InputError, require_between
from protonverify.core.grid import Grid
from protonverify.core.patient import same_patient
from protonverify.core.plan import Plan
from protonverify.core.structures import Structures
from protonverify.core.volume import Dose, Volume
from protonverify.dose.machine import GENERIC_BEAM_MODEL, GENERIC_CALIBRATION, BeamModel
from protonverify.dose.pencil import pencil_beam_dose
from protonverify.dose.planner import plan_beams

ENGINE = {"dose": "pencil", "beam_model": GENERIC_BEAM_MODEL.name, "ct_calibration": "generic"}


@dataclass(frozen=True)
class PlanSettings:
    target: str
    gantry_deg: tuple[float, ...]
    dose_gy: float = 2.0  # the target's mean in one fraction, RBE-weighted
    fractions: int = 1
    margin_mm: float = 5.0

    def __post_init__(self) -> None:
        require_between("The number of beams", len(self.gantry_deg), 1, 12)
        for angle_deg in self.gantry_deg:
            require_between("A gantry angle in degrees", angle_deg, -360, 360)
        require_between("The dose of a fraction in Gy", self.dose_gy, 0.01, 40)
        require_between("The number of fractions", self.fractions, 1, 100)
        require_between("The margin in mm", self.margin_mm, 0, 30)


def make_plan(ct: Volume, structures: Structures, settings: PlanSettings) -> Plan:
    patient = same_patient({"CT": ct.patient, "structures": structures.patient})
    plan = plan_beams(
        GENERIC_CALIBRATION.stopping_power(replace(ct, patient=patient)),
        structures.find(settings.target),
        settings.gantry_deg,
        settings.dose_gy,
        settings.margin_mm,
    )
    return replace(plan, fractions=settings.fractions)


@dataclass(frozen=True)
class DoseSettings:
    voxel_mm: float = 2.0
    per_fraction: bool = False  # otherwise the whole course, as planning systems export it
    physical: bool = False  # otherwise RBE-weighted
    beam_model: str | None = None  # "generic" uses the built-in model whatever the plan's machine

    def __post_init__(self) -> None:
        require_between("The dose voxel size in mm", self.voxel_mm, 0.5, 10)
        if self.beam_model not in (None, "generic"):
            raise InputError(f"The beam model '{self.beam_model}' is unknown; the only one is 'generic'.")


def beam_model_for(plan: Plan, settings: DoseSettings) -> BeamModel:
    if settings.beam_model is None and plan.machine != GENERIC_BEAM_MODEL.name:
        raise InputError(
            f"The plan is for the machine '{plan.machine}', whose spots and monitor units differ from the "
            "built-in model's. To accept a dose that is only indicative, give --beam-model generic."
        )
    return GENERIC_BEAM_MODEL


def calculate_dose(ct: Volume, plan: Plan, settings: DoseSettings, grid: Grid | None = None) -> Dose:
    """By default on a grid that covers the CT."""
    patient = same_patient({"CT": ct.patient, "plan": plan.patient})
    dose = pencil_beam_dose(
        replace(plan, patient=patient),
        GENERIC_CALIBRATION.stopping_power(ct),
        grid or ct.grid.with_spacing(settings.voxel_mm),
        beam_model_for(plan, settings),
    )
    if not settings.per_fraction:
        kind = replace(dose.kind, period="course" if plan.fractions > 1 else None)  # one fraction is both
        dose = replace(dose, values=dose.values * plan.fractions, kind=kind)
    return dose.physical() if settings.physical else dose
