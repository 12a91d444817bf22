"""Installing, with the user's consent, what Slicer does not bundle."""

import importlib.metadata
import importlib.util
import tempfile
from contextlib import suppress
from pathlib import Path

import slicer
import slicer.packaging

import protonverify
from protonverify.core.errors import InputError
from protonverify.peers.process import REQUIREMENTS, has_peer, install_peer, peer_folder

REQUESTER = "ProtonVerify"


def _missing() -> list[slicer.packaging.Requirement]:
    requirements = slicer.packaging.load_requirements(
        Path(protonverify.__file__).with_name("requirements.txt")
    )
    return [requirement for requirement in requirements if not slicer.packaging.pip_check(requirement)]


def ensure_dependencies() -> None:
    """Every package that is there already stays at its version."""
    torch = next((requirement for requirement in _missing() if requirement.name == "torch"), None)
    if torch and importlib.util.find_spec(
        "PyTorchUtils"
    ):  # that extension knows which build suits the computer
        logic = importlib.import_module("PyTorchUtils").PyTorchUtilsLogic()
        if logic.installTorch(askConfirmation=True, torchVersionRequirement=str(torch.specifier)) is None:
            raise InputError("ProtonVerify needs PyTorch, which was not installed.")
    if not (missing := _missing()):
        return
    # Of two copies of a package, the first on the path is the one in use.
    installed = {one.name.lower(): one.version for one in reversed(list(importlib.metadata.distributions()))}
    with tempfile.TemporaryDirectory() as folder:
        constraints = Path(folder) / "constraints.txt"
        constraints.write_text("\n".join(f"{name}=={version}" for name, version in installed.items()))
        with suppress(RuntimeError):  # the user declined
            slicer.packaging.pip_ensure(missing, constraints=constraints, requester=REQUESTER)
    if missing := _missing():
        raise InputError(f"ProtonVerify needs {', '.join(map(str, missing))}, which were not installed.")


def ensure_engine(name: str) -> None:
    if name not in REQUIREMENTS or has_peer(name):
        return
    question = f"This engine needs {REQUIREMENTS[name]}. Download it into {peer_folder(name)}?"
    if not slicer.util.confirmOkCancelDisplay(f"{question}\n\nSlicer's own packages are not changed."):
        raise InputError(f"{REQUIREMENTS[name]} was not installed. Choose the fast engine, or allow it.")
    install_peer(name, lambda words: slicer.packaging.pip_install(words, requester=REQUESTER))
