"""Whom an image, a structure set or a plan belongs to."""

from dataclasses import dataclass, field, fields

from protonverify.core.errors import InputError


@dataclass(frozen=True)
class Patient:
    """DICOM identity. Research formats have none, and leave every field empty."""

    id: str = field(default="", repr=False)
    name: str = field(default="", repr=False)
    study_uid: str = ""
    frame_of_reference_uid: str = ""
    position: str = ""  # DICOM Patient Position, such as HFS


def same_patient(inputs: dict[str, Patient]) -> Patient:
    """The identity that the named inputs share; those without one adopt it."""
    for attribute, fault, advice in (
        ("id", "belong to different patients", "Choose files of one patient."),
        ("frame_of_reference_uid", "have different frames of reference", "Register and resample them first."),
    ):
        names = {getattr(patient, attribute): name for name, patient in inputs.items()}
        names.pop("", None)
        if len(names) > 1:
            raise InputError(f"The {' and the '.join(names.values())} {fault}. {advice}")
    stated = ([getattr(patient, f.name) for patient in inputs.values()] for f in fields(Patient))
    return Patient(*(next(filter(None, values), "") for values in stated))
