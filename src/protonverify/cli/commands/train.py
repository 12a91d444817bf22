from argparse import Namespace
from pathlib import Path
from typing import Any

from protonverify.cli.arguments import settings_from
from protonverify.io.output import new_file
from protonverify.networks.weights import save_weights
from protonverify.workflows.training import TrainingSettings, train_cascade, train_three_view


def _train(arguments: Namespace, train: Any, data: list[Any]) -> dict[str, Any]:
    with new_file(arguments.out, arguments.overwrite) as path:
        model, card = train(data, settings_from(arguments, TrainingSettings))
        save_weights(path, model, card)
    return card


def acoustic(arguments: Namespace) -> dict[str, Any]:
    patients = [(Path(ct), Path(structures), target) for ct, structures, target in arguments.patient]
    return _train(arguments, train_cascade, patients)


def sct(arguments: Namespace) -> dict[str, Any]:
    return _train(arguments, train_three_view, arguments.ct)
