"""Writing the planner's plans as DICOM RT Ion Plans."""

from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import RTIonPlanStorage, RTStructureSetStorage

from protonverify.core.plan import Beam, Plan
from protonverify.io import dicom
from protonverify.io.rtplan import DEVICES, TILTS


def write_plan(path: Path, plan: Plan) -> None:
    dataset = dicom.new_object(RTIonPlanStorage, "RTPLAN", plan.patient, plan.uid)
    numbered = list(enumerate(plan.beams, 1))
    dataset.RTPlanLabel = "Research only"
    dataset.RTPlanDate, dataset.RTPlanTime = dataset.InstanceCreationDate, dataset.InstanceCreationTime
    dataset.RTPlanGeometry = "TREATMENT_DEVICE"
    if uid := plan.patient.structure_set_uid:  # PATIENT demands that reference
        dataset.RTPlanGeometry = "PATIENT"
        dataset.ReferencedStructureSetSequence = [
            dicom.item(ReferencedSOPClassUID=RTStructureSetStorage, ReferencedSOPInstanceUID=uid)
        ]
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
    if beam.range_shifter or beam.unmodelled:
        raise ValueError("Only a beam with no devices can be written.")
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
    for keyword in TILTS:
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
        TreatmentMachineName=plan.machine[:16],
        TreatmentDeliveryType="TREATMENT",
        PrimaryDosimeterUnit=plan.meterset_unit,
        PatientSupportType="TABLE",
        ReferencedPatientSetupNumber=number,
        VirtualSourceAxisDistances=list(beam.source_distance_mm),
        NumberOfLateralSpreadingDevices=0,
        FinalCumulativeMetersetWeight=dicom.decimal(delivered),
        NumberOfControlPoints=len(points),
        IonControlPointSequence=points,
        NumberOfRangeShifters=0,
        **dict.fromkeys(DEVICES, 0),
    )
