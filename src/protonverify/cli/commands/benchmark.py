from argparse import Namespace
from typing import Any

import numba

from protonverify.core.errors import InputError
from protonverify.peers.process import install_peer
from protonverify.workflows.benchmark import BENCHMARKS


def benchmark(arguments: Namespace) -> dict[str, Any]:
    chosen = {name: entry for name, entry in BENCHMARKS.items() if arguments.kernel in (None, name)}
    outcome: dict[str, Any] = {"threads": numba.get_num_threads()}
    for name, (require_its_peer, run) in chosen.items():
        try:
            require_its_peer()
        except InputError as error:
            if arguments.kernel:
                raise
            outcome[name] = f"not timed: {error}"
        else:
            outcome[name] = run(arguments.full)
    return outcome


def install(arguments: Namespace) -> dict[str, Any]:
    return {name: str(install_peer(name)) for name in arguments.peers}
