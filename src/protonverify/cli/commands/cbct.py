from argparse import Namespace
from dataclasses import replace
from typing import Any

from protonverify.cli.arguments import settings_from
from protonverify.core.errors import InputError
from protonverify.core.patient import same_patient
from protonverify.io.results import new_result
from protonverify.io.scan import read_scan
from protonverify.io.volumes import read_series, read_structures
from protonverify.workflows import cbct
from protonverify.workflows.prior import Prior


def simulate(arguments: Namespace) -> dict[str, Any]:
    settings = settings_from(arguments, cbct.SimulationSettings)
    if bool(arguments.structures) != bool(arguments.target):
        raise InputError("Give both --structures and --target, or neither.")
    inputs = {"ct": arguments.ct, "structures": arguments.structures}
    with new_result(arguments.out, arguments.overwrite, "cbct simulate", settings, inputs) as result:
        ct, target = read_series(arguments.ct), None
        if arguments.structures:
            structures = read_structures(arguments.structures)
            same_patient({"CT": ct.volumes[0].patient, "structures": structures.patient})
            target = structures.find(arguments.target)
        day = cbct.simulate_day(ct, target, settings)
        day.save(result.folder)
        result.record.update(isocentre_mm=day.scan.geometry.isocentre_mm)
        result.record["settings"]["target"] = arguments.target
    return result.record


def reconstruction_settings(arguments: Namespace) -> cbct.ReconstructionSettings:
    schedule = cbct.SCHEDULES[arguments.engine]
    if arguments.iterations is not None:
        schedule = replace(schedule, main_iterations=arguments.iterations)
    return settings_from(arguments, cbct.ReconstructionSettings, schedule=schedule)


def reconstruct(arguments: Namespace) -> dict[str, Any]:
    settings = reconstruction_settings(arguments)
    inputs = {name: vars(arguments)[name] for name in ("scan", "planning", "motion", "alignment")}
    with new_result(arguments.out, arguments.overwrite, "cbct reconstruct", settings, inputs) as result:
        prior = Prior.read(arguments.planning, arguments.motion, arguments.alignment)
        scanned = cbct.reconstruct_cbct(read_scan(arguments.scan), prior, settings)
        scanned.save(result.folder)
        result.record.update(engine={"cone_beam": settings.engine}, phases=scanned.series.names)
    return result.record
