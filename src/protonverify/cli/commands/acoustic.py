from argparse import Namespace
from dataclasses import asdict
from typing import Any

from protonverify.acoustics.probe import Pose
from protonverify.cli.arguments import settings_from
from protonverify.io.output import new_file
from protonverify.io.results import new_result
from protonverify.io.rf import read_rf, write_rf
from protonverify.io.volumes import read_ct, read_dose
from protonverify.workflows import acoustic
from protonverify.workflows.describe import describe_recording


def simulate(arguments: Namespace) -> dict[str, Any]:
    if given := arguments.pose:
        pose = Pose(given[:3], given[3:6], given[6:])
    else:
        pose = Pose.transperineal(arguments.aim_mm, arguments.tilt_deg)
    settings = settings_from(arguments, acoustic.RecordingSettings, pose=pose)
    with new_file(arguments.out, arguments.overwrite) as path:
        recording = acoustic.simulate_rf(read_ct(arguments.ct), read_dose(arguments.dose), settings)
        write_rf(path, recording)
    return describe_recording(recording) | {"settings": asdict(settings)}


def reconstruct(arguments: Namespace) -> dict[str, Any]:
    settings = settings_from(arguments, acoustic.ReconstructionSettings)
    inputs = {"ct": arguments.ct, "rf": arguments.rf}
    with new_result(arguments.out, arguments.overwrite, "acoustic reconstruct", settings, inputs) as result:
        ct = read_ct(arguments.ct)
        acoustic.reconstruct_dose(ct, read_rf(arguments.rf), settings, arguments.weights).save(
            result, ct.grid
        )
    return result.record
