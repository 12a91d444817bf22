from argparse import Namespace
from typing import Any

import numba

from protonverify.peers.process import install_peer, require_peer
from protonverify.workflows.benchmark import BENCHMARKS


def benchmark(arguments: Namespace) -> dict[str, Any]:
    chosen = {name: entry for name, entry in BENCHMARKS.items() if arguments.kernel in (None, name)}
    for peer, _ in chosen.values():
        require_peer(peer)
    return {"threads": numba.get_num_threads()} | {
        name: run(arguments.full) for name, (_, run) in chosen.items()
    }


def install(arguments: Namespace) -> dict[str, Any]:
    return {name: str(install_peer(name)) for name in arguments.peers}
