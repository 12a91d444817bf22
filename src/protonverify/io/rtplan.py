"""DICOM RT Ion Plans for scanned protons."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import RTIonPlanStorage

from protonverify.core.errors import InputError
from protonverify.core.grid import vector
from protonverify.core.plan import Beam, Plan
from protonverify.io import dicom

_DEVICES = {
    "NumberOfRangeShifters": "a range shifter",
    "NumberOfRangeModulators": "a range modulator",
    "NumberOfBlocks": "an aperture or block",
    "NumberOfCompensators": "a compensator",
    "NumberOfBoli": "a bolus",
    "NumberOfWedges": "a wedge",
}
_TILTS = ("TableTopPitchAngle", "TableTopRollAngle", "GantryPitchAngle")


def read_plan(path: Path) -> Plan:
    with dicom.opened(path, "RTPLAN") as dataset:
        if "IonBeamSequence" not in dataset:
            raise InputError(f"{path} is a photon or electron plan; expected an RT Ion Plan.")
        if len(dataset.FractionGroupSequence) != 1:
            raise InputError(f"{path} has several fraction groups. Export each as a plan of its own.")
        group = dataset.FractionGroupSequence[0]
        metersets = {
            int(beam.ReferencedBeamNumber): beam.get("BeamMeterset") for beam in group.ReferencedBeamSequence
        }
        positions = {int(s.PatientSetupNumber): s.PatientPosition for s in dataset.PatientSetupSequence}
        treating = [beam for beam in dataset.IonBeamSequence if beam.get("TreatmentDeliveryType") != "SETUP"]
        beams = tuple(
            _read_beam(
                beam,
                float(metersets[int(beam.BeamNumber)]),
                positions[int(beam.get("ReferencedPatientSetupNumber") or min(positions))],
            )
            for beam in treating
        )
        machines = {
            (str(beam.get("TreatmentMachineName") or ""), beam.PrimaryDosimeterUnit) for beam in treating
        }
        if len(machines) != 1:
            raise InputError(
                f"The beams of {path} are for {len(machines)} machines or meterset units; expected one."
            )
        machine, unit = machines.pop()
        patient = replace(dicom.patient_of(dataset), position=beams[0].patient_position)
        return Plan(
            beams, machine, int(group.NumberOfFractionsPlanned), unit, patient, str(dataset.SOPInstanceUID)
        )


def _unmodelled(beam: Dataset) -> list[str]:
    points = beam.IonControlPointSequence
    found = [name for keyword, name in _DEVICES.items() if beam.get(keyword)]
    if beam.RadiationType != "PROTON":
        found.append(f"radiation of type {beam.RadiationType}")
    if not beam.ScanMode.startswith("MODULATED"):
        found.append("passive scattering or uniform scanning")
    if any(abs(points[0].get(keyword) or 0) > 0.01 for keyword in _TILTS):
        found.append("pitch or roll")
    if len({float(point.GantryAngle) for point in points if "GantryAngle" in point}) > 1:
        found.append("a moving gantry")
    return found


def _read_beam(beam: Dataset, meterset: float, position: str) -> Beam:
    name = str(beam.get("BeamName") or beam.BeamNumber)
    if found := _unmodelled(beam):
        raise InputError(f"Beam '{name}' uses {' and '.join(found)}, which the dose engine does not model.")
    first = beam.IonControlPointSequence[0]
    energy_mev, layers = np.nan, []
    for point in beam.IonControlPointSequence:
        energy_mev = float(point.get("NominalBeamEnergy") or energy_mev)
        weights = np.atleast_1d(np.array(point.ScanSpotMetersetWeights, float))
        xy = np.reshape(point.ScanSpotPositionMap, (len(weights), 2))
        layers.append(np.column_stack([np.full(len(weights), energy_mev), xy, weights]))
    spots = np.concatenate(layers)
    total = float(beam.FinalCumulativeMetersetWeight)
    if not (
        np.isfinite(spots).all() and spots[:, 3].min() >= 0 and abs(spots[:, 3].sum() - total) < 1e-3 * total
    ):
        raise InputError(
            f"The spot weights of beam '{name}' do not add up to its meterset. Export the plan again."
        )
    spots = spots[spots[:, 3] > 0]
    distance_x, distance_y = map(float, beam.VirtualSourceAxisDistances)
    return Beam(
        name,
        float(first.GantryAngle),
        float(first.PatientSupportAngle),
        vector(list(first.IsocenterPosition)),
        (distance_x, distance_y),
        position,
        spots[:, 0],
        spots[:, 1:3],
        spots[:, 3] * meterset / spots[:, 3].sum(),
    )


def write_plan(path: Path, plan: Plan) -> None:
    dataset = dicom.new_object(RTIonPlanStorage, "RTPLAN", plan.patient, plan.uid)
    numbered = list(enumerate(plan.beams, 1))
    dataset.RTPlanLabel = "Research only"
    dataset.RTPlanDate, dataset.RTPlanTime = dataset.InstanceCreationDate, dataset.InstanceCreationTime
    dataset.RTPlanGeometry = "TREATMENT_DEVICE"  # PATIENT would demand a reference to a structure set
    dataset.PlanIntent = "RESEARCH"
    dataset.ApprovalStatus = "UNAPPROVED"
    dataset.PatientSetupSequence = [
        dicom.item(PatientSetupNumber=n, PatientPosition=beam.patient_position) for n, beam in numbered
    ]
    dataset.FractionGroupSequence = [
        dicom.item(
            FractionGroupNumber=1,
            NumberOfFractionsPlanned=plan.fractions,
            NumberOfBeams=len(plan.beams),
            NumberOfBrachyApplicationSetups=0,
            ReferencedBeamSequence=[
                dicom.item(ReferencedBeamNumber=n, BeamMeterset=dicom.decimal(beam.meterset.sum()))
                for n, beam in numbered
            ],
        )
    ]
    dataset.IonBeamSequence = [_beam_item(n, beam, plan) for n, beam in numbered]
    dataset.save_as(path, enforce_file_format=True)


def _beam_item(number: int, beam: Beam, plan: Plan) -> Dataset:
    points: list[Dataset] = []
    delivered = 0.0
    for energy_mev in np.unique(beam.energy_mev)[::-1]:
        layer = beam.energy_mev == energy_mev
        # A layer is a pair of control points; the second only closes it.
        for weights in (beam.meterset[layer], np.zeros(layer.sum())):
            points.append(
                dicom.item(
                    ControlPointIndex=len(points),
                    NominalBeamEnergy=dicom.decimal(energy_mev),
                    CumulativeMetersetWeight=dicom.decimal(delivered),
                    ScanSpotTuneID="1",
                    NumberOfScanSpotPositions=len(weights),
                    ScanSpotPositionMap=beam.position_mm[layer].ravel().tolist(),
                    ScanSpotMetersetWeights=weights.tolist(),
                    NumberOfPaintings=1,
                )
            )
            delivered += weights.sum()
    angles = {"Gantry": beam.gantry_deg, "PatientSupport": beam.couch_deg, "BeamLimitingDevice": 0}
    for axis, angle_deg in angles.items():
        points[0].update({f"{axis}Angle": dicom.decimal(angle_deg % 360), f"{axis}RotationDirection": "NONE"})
    for keyword in _TILTS:
        points[0].update({keyword: 0.0, keyword.replace("Angle", "RotationDirection"): "NONE"})
    points[0].update({f"TableTop{axis}Position": None for axis in ("Vertical", "Longitudinal", "Lateral")})
    points[0].update(
        {"SnoutPosition": None, "IsocenterPosition": list(map(dicom.decimal, beam.isocentre_mm))}
    )
    return dicom.item(
        BeamNumber=number,
        BeamName=beam.name,
        BeamType="STATIC",
        RadiationType="PROTON",
        ScanMode="MODULATED",
        ModulatedScanModeType="STATIONARY",
        TreatmentMachineName=plan.machine,
        TreatmentDeliveryType="TREATMENT",
        PrimaryDosimeterUnit=plan.meterset_unit,
        PatientSupportType="TABLE",
        ReferencedPatientSetupNumber=number,
        VirtualSourceAxisDistances=list(beam.source_distance_mm),
        NumberOfLateralSpreadingDevices=0,
        FinalCumulativeMetersetWeight=dicom.decimal(delivered),
        NumberOfControlPoints=len(points),
        IonControlPointSequence=points,
        **dict.fromkeys(_DEVICES, 0),
    )
