from argparse import Namespace
from typing import Any

from protonverify.cli.arguments import settings_from
from protonverify.io.volumes import read_ct, read_dose, read_structures, read_volume
from protonverify.metrics.agreement import compare_doses, compare_images
from protonverify.metrics.gamma import GammaCriterion
from protonverify.workflows.compare import structure_doses


def gamma_criterion(arguments: Namespace) -> GammaCriterion:
    percent, distance_mm = arguments.gamma
    return settings_from(arguments, GammaCriterion, dose_percent=percent, distance_mm=distance_mm)


def dose(arguments: Namespace) -> dict[str, Any]:
    criterion = gamma_criterion(arguments)
    doses = read_dose(arguments.reference), read_dose(arguments.evaluated)
    outcome: dict[str, Any] = {"settings": vars(criterion) | {"normalise": arguments.normalise}}
    outcome |= compare_doses(*doses, criterion, arguments.normalise).metrics
    if arguments.structures:
        outcome["structures"] = structure_doses(*doses, read_structures(arguments.structures))
    return outcome


def image(arguments: Namespace) -> dict[str, Any]:
    within = arguments.within and read_volume(arguments.within)
    return compare_images(read_ct(arguments.reference), read_ct(arguments.evaluated), within)
