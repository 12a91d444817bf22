"""Installing a peer into a folder of its own, and running its worker script there.

k-wave-python pins old releases of NumPy and SciPy, and RTK can crash its host, so neither shares
the product's environment or process.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from protonverify.core.errors import InputError
from protonverify.core.grid import Array

REQUIREMENTS = {"kwave": "k-wave-python==0.6.2", "rtk": "itk-rtk==2.7.*"}
_MODULES = {"kwave": "kwave", "rtk": "itk"}


def peer_folder(name: str) -> Path:
    root = os.environ.get("PROTONVERIFY_PEERS") or Path(sys.prefix) / "share" / "protonverify"
    return Path(root) / name


def install_peer(name: str) -> Path:
    """Download the peer with pip, unless it is there. This is the product's only use of the network."""
    folder = peer_folder(name)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            target = Path(scratch) / name
            pip = [
                sys.executable,
                "-m",
                "pip",
                "install",
                "--quiet",
                "--target",
                str(target),
                REQUIREMENTS[name],
            ]
            if subprocess.run(pip, stdout=sys.stderr).returncode:
                raise InputError(f"pip could not install {REQUIREMENTS[name]}; its message is above.")
            target.rename(folder)
    return folder


def require_peer(name: str) -> None:
    if not (peer_folder(name).exists() or importlib.util.find_spec(_MODULES[name])):
        raise InputError(f"{REQUIREMENTS[name]} is not installed. Run: protonverify install {name}")


def run_peer(name: str, **inputs: Any) -> dict[str, Array]:
    """Hand arrays to `<name>_worker.py` and return the arrays that it saves."""
    require_peer(name)
    environment = {**os.environ, "PYTHONPATH": str(peer_folder(name))}
    environment.pop("ITK_AUTOLOAD_PATH", None)
    with tempfile.TemporaryDirectory() as scratch:
        request, reply = Path(scratch) / "request.npz", Path(scratch) / "reply.npz"
        np.savez(request, **inputs)
        command = [
            sys.executable,
            "-P",
            str(Path(__file__).with_name(f"{name}_worker.py")),
            str(request),
            str(reply),
        ]
        worker = subprocess.run(command, env=environment, capture_output=True, text=True)
        if worker.returncode:
            raise RuntimeError(
                f"The {name} worker ended with status {worker.returncode}:\n{worker.stderr[-2000:]}"
            )
        with np.load(reply) as arrays:
            return dict(arrays)
