"""The plan recalculated on the day's breathing anatomy, from a one-minute cone-beam scan."""

import sys
from pathlib import Path
from typing import Any

from slicer.ScriptedLoadableModule import ScriptedLoadableModule

# Installed, the packages lie beside this file. In a checkout they are in src.
if (_SOURCE := Path(__file__).resolve().parents[1] / "src").is_dir():
    sys.path.insert(0, str(_SOURCE))

from protonverify_slicer.module import describe_module
from SyntheticCT4DLib.logic import SyntheticCT4DLogic
from SyntheticCT4DLib.self_test import SyntheticCT4DTest
from SyntheticCT4DLib.widget import SyntheticCT4DWidget

__all__ = ["SyntheticCT4D", "SyntheticCT4DLogic", "SyntheticCT4DTest", "SyntheticCT4DWidget"]


class SyntheticCT4D(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        describe_module(
            parent,
            "Synthetic CT 4D",
            "Turns a one-minute cone-beam scan into 4D synthetic CTs, and recalculates the plan on them. "
            "Choose the planning 4D-CT, the plan, and a scan or a CBCT in the treated position. "
            "The dose is compared with that on the planning CT, or on a reference CT of the same day.",
        )
