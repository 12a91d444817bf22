from argparse import Namespace
from typing import Any

from protonverify.cli.arguments import settings_from
from protonverify.cli.commands.cbct import reconstruction_settings
from protonverify.cli.commands.compare import gamma_criterion
from protonverify.cli.commands.dose import site, structures
from protonverify.core.errors import InputError
from protonverify.io.results import new_result
from protonverify.io.rtplan import read_plan
from protonverify.io.scan import read_scan
from protonverify.io.volumes import read_series
from protonverify.workflows import adapt as workflow
from protonverify.workflows.cbct import ScannedSeries
from protonverify.workflows.compare import ComparisonSettings
from protonverify.workflows.dose import DoseSettings
from protonverify.workflows.prior import Prior
from protonverify.workflows.sct import SyntheticCTSettings, synthesise_ct


def sct(arguments: Namespace) -> dict[str, Any]:
    settings = SyntheticCTSettings(completed_from_planning=bool(arguments.planning))
    inputs = {name: vars(arguments)[name] for name in ("cbct", "planning", "alignment")}
    with new_result(arguments.out, arguments.overwrite, "sct", settings, inputs) as result:
        planning = arguments.planning and Prior.read(arguments.planning, None, arguments.alignment).aligned()
        synthetic, card = synthesise_ct(ScannedSeries.read(arguments.cbct), planning, arguments.weights)
        synthetic.save(result.folder)
        result.record.update(weights=card, phases=synthetic.series.names)
    return result.record


def adapt(arguments: Namespace) -> dict[str, Any]:
    settings = workflow.AdaptSettings(
        reconstruction_settings(arguments),
        settings_from(
            arguments, DoseSettings, voxel_mm=arguments.dose_voxel_mm, engine=arguments.dose_engine
        ),
        ComparisonSettings(gamma_criterion(arguments), levels=arguments.levels),
    )
    given = ("scan", "cbct", "sct", "planning", "motion", "alignment", "plan", "structures", "reference")
    if bool(arguments.scan) == bool(arguments.cbct or arguments.sct):
        raise InputError("Start either from --scan, or from --cbct or --sct.")
    inputs = {name: vars(arguments)[name] for name in (*given, "calibration")}
    inputs["beam_model"] = (
        arguments.beam_model if arguments.beam_model and arguments.beam_model.exists() else None
    )
    with new_result(arguments.out, arguments.overwrite, "adapt", settings, inputs) as result:
        adapted = workflow.adapt(
            workflow.Day(
                arguments.scan and read_scan(arguments.scan),
                arguments.cbct and ScannedSeries.read(arguments.cbct),
                arguments.sct and ScannedSeries.read(arguments.sct),
            ),
            Prior.read(arguments.planning, arguments.motion, arguments.alignment),
            read_plan(arguments.plan),
            structures(arguments),
            settings,
            arguments.reference and read_series(arguments.reference),
            arguments.weights,
            site(arguments),
        )
        adapted.save(result)
        result.record["engine"] |= {"cone_beam": arguments.engine} if arguments.scan else {}
    return result.record if arguments.json else workflow.headline(result.record)
