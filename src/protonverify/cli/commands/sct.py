from argparse import Namespace
from typing import Any

from protonverify.cli.arguments import settings_from
from protonverify.cli.commands.cbct import reconstruction_settings
from protonverify.cli.commands.compare import gamma_criterion
from protonverify.io.results import new_result
from protonverify.io.rtplan import read_plan
from protonverify.io.scan import read_scan
from protonverify.io.volumes import read_series, read_structures
from protonverify.workflows import adapt as workflow
from protonverify.workflows.cbct import ScannedSeries
from protonverify.workflows.dose import DoseSettings
from protonverify.workflows.sct import SyntheticCTSettings, synthesise_ct


def sct(arguments: Namespace) -> dict[str, Any]:
    settings = SyntheticCTSettings(completed_from_planning=bool(arguments.planning))
    inputs = {"cbct": arguments.cbct, "planning": arguments.planning}
    with new_result(arguments.out, arguments.overwrite, "sct", settings, inputs) as result:
        planning = arguments.planning and read_series(arguments.planning)
        synthetic, card = synthesise_ct(ScannedSeries.read(arguments.cbct), planning, arguments.weights)
        synthetic.save(result.folder)
        result.record.update(weights=card, phases=synthetic.series.names)
    return result.record


def adapt(arguments: Namespace) -> dict[str, Any]:
    settings = workflow.AdaptSettings(
        reconstruction_settings(arguments),
        settings_from(arguments, DoseSettings, voxel_mm=None),
        gamma_criterion(arguments),
    )
    inputs = {name: vars(arguments)[name] for name in ("scan", "planning", "plan", "structures", "reference")}
    with new_result(arguments.out, arguments.overwrite, "adapt", settings, inputs) as result:
        adapted = workflow.adapt(
            read_scan(arguments.scan),
            read_series(arguments.planning),
            read_plan(arguments.plan),
            read_structures(arguments.structures),
            settings,
            arguments.reference and read_series(arguments.reference),
            arguments.weights,
        )
        adapted.save(result)
    return result.record if arguments.json else workflow.headline(result.record)
