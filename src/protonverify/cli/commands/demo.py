from argparse import Namespace
from typing import Any

from protonverify.cli.arguments import settings_from
from protonverify.io.results import new_result
from protonverify.workflows import adapt
from protonverify.workflows.demo import DEMOS, PHANTOMS, DemoSettings, planned_phantom, run_demo


def demo(arguments: Namespace) -> dict[str, Any]:
    settings, outcome = settings_from(arguments, DemoSettings), {}
    for name in [arguments.pipeline] if arguments.pipeline else DEMOS:
        record = run_demo(name, arguments.out / name, settings, arguments.overwrite)
        headline = adapt.headline(record) if name == "sct" else record["metrics"]["normalised_dose"]
        outcome[name] = (record if arguments.json else headline) | {
            "figure": str(arguments.out / name / "figure.png")
        }
    return outcome


def phantom(arguments: Namespace) -> dict[str, Any]:
    settings = PHANTOMS[arguments.site][1]
    with new_result(arguments.out, arguments.overwrite, f"phantom {arguments.site}", settings, {}) as result:
        planned_phantom(arguments.site, arguments.seed or 0, result.folder)
        result.record.update(seed=arguments.seed or 0, target=settings.target)
    return result.record
