"""RF as IPASC HDF5. What IPASC has no field for, such as the probe's pose, is in an attribute of our own."""

import json
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from protonverify.acoustics.probe import Pose, Probe, Recording
from protonverify.core.errors import InputError, require_readable_version
from protonverify.core.patient import Patient
from protonverify.io.dicom import require_existing

FORMAT_VERSION = 1
_SAMPLES = "binary_time_series_data"
_DESCRIPTION = "protonverify"


def write_rf(path: Path, recording: Recording) -> None:
    probe, pose = recording.probe, recording.pose
    samples = recording.rf.astype(np.float32)[:, :, None, None]
    corners_m = probe.box(pose).corners_mm / 1000
    with h5py.File(path, "w") as file:
        file[_SAMPLES] = samples
        file.create_group("meta_data").update(
            uuid=str(uuid.uuid4()),
            encoding="raw",
            compression="None",
            data_type="float",
            dimensionality="time",
            sizes=samples.shape,
            ad_sampling_rate=probe.sampling_rate_hz,
        )
        file.create_group("meta_data_device/general").update(
            unique_identifier=str(uuid.uuid5(uuid.NAMESPACE_OID, repr(probe))),
            field_of_view=np.column_stack([corners_m.min(axis=0), corners_m.max(axis=0)]).ravel(),
            num_detectors=len(samples),
            num_illuminators=0,
        )
        for n, position_mm in enumerate(probe.element_positions_mm(pose)):
            file[f"meta_data_device/detectors/{n:010d}/detector_position"] = position_mm / 1000
        file.attrs[_DESCRIPTION] = json.dumps(
            {
                "format_version": FORMAT_VERSION,
                "probe": asdict(probe),
                "pose": asdict(pose),
                "sensitivity_per_pa": recording.sensitivity_per_pa,
                "frame_of_reference_uid": recording.patient.frame_of_reference_uid,
            }
        )


def read_rf(path: Path) -> Recording:
    require_existing(path)
    try:
        with h5py.File(path) as file:
            if _DESCRIPTION not in file.attrs:
                raise InputError(
                    f"{path} does not say which probe recorded it or where that was. "
                    "Save the RF with protonverify.io.rf.write_rf."
                )
            stated = json.loads(file.attrs[_DESCRIPTION])
            require_readable_version(path, stated["format_version"], FORMAT_VERSION)
            probe, samples = probe_from(stated["probe"]), file[_SAMPLES]
            expected = (probe.elements_across**2, probe.samples, 1, 1)
            if samples.shape != expected or file["meta_data/ad_sampling_rate"][()] != probe.sampling_rate_hz:
                raise InputError(
                    f"The samples in {path} do not fit its probe; expected {expected} "
                    f"at {probe.sampling_rate_hz:g} Hz."
                )
            rf = samples[:, :, 0, 0].astype(np.float32)
            pose = Pose(**_with_tuples(stated["pose"]))
            patient = Patient(frame_of_reference_uid=stated["frame_of_reference_uid"])
            return Recording(rf, probe, pose, stated["sensitivity_per_pa"], patient)
    except (OSError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} cannot be read as IPASC HDF5 ({error}).") from error


def probe_from(fields: dict[str, Any]) -> Probe:
    return Probe(**_with_tuples(fields))


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
