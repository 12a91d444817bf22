"""Results as DICOM that a planning system files with the patient's own."""

from dataclasses import replace
from pathlib import Path

from protonverify.core.errors import InputError
from protonverify.core.patient import same_patient
from protonverify.core.plan import Plan
from protonverify.core.volume import Dose, PhaseSeries
from protonverify.io.dicom_ct import write_dicom_series
from protonverify.io.rtdose import write_rtdose


def export_dicom(folder: Path, plan: Plan, cts: PhaseSeries | None, doses: dict[str, Dose]) -> None:
    """The plan lends its patient, study and frame of reference."""
    if not (cts or doses):
        raise InputError("There is nothing to export. Give a synthetic CT or a dose.")
    given = {"CT": cts.volumes[0].patient} if cts else {}
    patient = same_patient(
        {"plan": plan.patient, **given, **{name: dose.patient for name, dose in doses.items()}}
    )
    numbers = {beam.number for beam in plan.beams}
    if any(
        one.origin.plan_uid not in ("", plan.uid) or set(one.origin.beams) - numbers for one in doses.values()
    ):
        raise InputError("A dose was calculated for another plan. Export it with that one.")
    if cts:
        write_dicom_series(
            folder, cts.with_average() if len(cts.volumes) > 1 else {"ct": cts.volumes[0]}, patient
        )
    for name, dose in doses.items():
        write_rtdose(
            folder / f"{name}.dcm",
            replace(dose, patient=patient, origin=replace(dose.origin, plan_uid=plan.uid)),
        )
