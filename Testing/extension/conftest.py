import sys
from pathlib import Path

import pytest

import host

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / name) for name in ("ProtonAcousticDose", "SyntheticCT4D")]


@pytest.fixture(autouse=True)
def _empty_scene_and_no_swallowed_errors(monkeypatch):
    swallowed = []
    monkeypatch.setattr(sys, "excepthook", lambda _, error, __: swallowed.append(error))
    host.scene.Clear()
    yield
    if swallowed:
        raise swallowed[0]
    assert not list(Path(host.slicer.app.temporaryPath).glob("ProtonVerify-*")), (
        "patient data was left behind"
    )
