from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from protonverify.cli.arguments import settings_from
from protonverify.cli.commands.acoustic import patients
from protonverify.io.results import new_result
from protonverify.networks.cascade import Cascade
from protonverify.networks.weights import load_weights, shipped
from protonverify.workflows.study import StudySettings, run_study, subjects
from protonverify.workflows.study_report import headline, save_study


def study(arguments: Namespace) -> dict[str, Any]:
    settings, given = settings_from(arguments, StudySettings), patients(arguments)
    inputs = {
        f"{name}_{n}": path
        for n, one in enumerate(given, 1)
        for name, path in (("ct", one[0]), ("structures", one[1]))
    }
    with (
        new_result(arguments.out, arguments.overwrite, "acoustic study", settings, inputs) as result,
        TemporaryDirectory(dir=result.folder.parent) as scratch,
    ):
        weights = arguments.weights or shipped(Cascade)
        result.record["weights"] = load_weights(weights, Cascade)[1]
        save_study(result, *run_study(subjects(given, settings, arguments.cache or Path(scratch)), weights))
    return result.record if arguments.json else headline(result.record["metrics"])
