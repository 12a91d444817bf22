from argparse import Namespace
from typing import Any

from protonverify.cli.arguments import settings_from
from protonverify.io.output import new_file
from protonverify.io.rtplan import read_plan, write_plan
from protonverify.io.volumes import read_ct, read_structures, write_volume
from protonverify.workflows.describe import describe_plan, describe_volume
from protonverify.workflows.dose import ENGINE, DoseSettings, PlanSettings, calculate_dose, make_plan


def plan(arguments: Namespace) -> dict[str, Any]:
    settings = settings_from(arguments, PlanSettings)
    with new_file(arguments.out, arguments.overwrite) as path:
        made = make_plan(read_ct(arguments.ct), read_structures(arguments.structures), settings)
        write_plan(path, made)
    return describe_plan(made)


def dose(arguments: Namespace) -> dict[str, Any]:
    settings = settings_from(arguments, DoseSettings)
    with new_file(arguments.out, arguments.overwrite) as path:
        given = read_plan(arguments.plan)
        calculated = calculate_dose(read_ct(arguments.ct), given, settings)
        write_volume(path, calculated, given.uid)
    return describe_volume(calculated) | {"engine": ENGINE}
