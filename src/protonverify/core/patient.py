"""Whom an image, a structure set or a plan belongs to."""

from dataclasses import dataclass, field, fields, replace

from protonverify.core.errors import InputError


@dataclass(frozen=True)
class Patient:
    """DICOM identity. Research formats have none, and leave every field empty."""

    id: str = field(default="", repr=False)
    name: str = field(default="", repr=False)
    study_uid: str = ""
    frame_of_reference_uid: str = ""
    position: str = ""  # DICOM Patient Position, such as HFS
    structure_set_uid: str = ""  # of the structures themselves, or of those that a plan was made on
    details: tuple[tuple[str, str], ...] = field(
        default=(), repr=False
    )  # that a planning system checks on import


def same_patient(inputs: dict[str, Patient]) -> Patient:
    """The identity that the named inputs share; those without one adopt it.

    A plan that cites the very structure set belongs to it, even if it was since filed under another ID.
    """
    owners = {
        one.structure_set_uid: one for one in reversed(inputs.values()) if one.structure_set_uid and one.id
    }
    inputs = {
        name: replace(one, id=owners.get(one.structure_set_uid, one).id) for name, one in inputs.items()
    }
    for attribute, fault, advice in (
        ("id", "belong to different patients", "Choose files of one patient."),
        ("frame_of_reference_uid", "have different frames of reference", "Register and resample them first."),
    ):
        names = {getattr(patient, attribute): name for name, patient in inputs.items()}
        names.pop("", None)
        if len(names) > 1:
            raise InputError(f"The {' and the '.join(names.values())} {fault}. {advice}")
    stated = {f.name: [getattr(patient, f.name) for patient in inputs.values()] for f in fields(Patient)}
    return Patient(**{name: next(filter(None, values)) for name, values in stated.items() if any(values)})
