from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from protonverify.acoustics.probe import AC_COUPLED_HZ, Probe
from protonverify.cli.arguments import settings_from
from protonverify.cli.commands.acoustic import patients, probe_fields, tissues
from protonverify.io.output import new_file
from protonverify.networks.cascade import Cascade
from protonverify.networks.weights import load_weights, save_weights
from protonverify.workflows.acoustic_cases import Sources
from protonverify.workflows.training import TrainingSettings, train_cascade, train_three_view


def acoustic(arguments: Namespace) -> dict[str, Any]:
    fields = probe_fields(arguments)
    probes = (Probe.from_fields(fields),) if fields else (Probe(), Probe(high_pass_hz=AC_COUPLED_HZ))
    sources = Sources(patients(arguments), probes, tissues(arguments), not arguments.no_phantoms)
    given = arguments.start_from
    start = load_weights(None if given == "shipped" else Path(given), Cascade) if given else None
    return _saved(arguments, lambda settings: train_cascade(sources, settings, start))


def sct(arguments: Namespace) -> dict[str, Any]:
    return _saved(arguments, lambda settings: train_three_view(arguments.ct, settings))


def _saved(arguments: Namespace, train: Callable[[TrainingSettings], Any]) -> dict[str, Any]:
    with new_file(arguments.out, arguments.overwrite) as path:
        model, card = train(settings_from(arguments, TrainingSettings))
        save_weights(path, model, card)
    return card
