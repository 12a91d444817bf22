"""The dose that a patient got, from the ultrasound of the proton beam."""

import sys
from pathlib import Path
from typing import Any

from slicer.ScriptedLoadableModule import ScriptedLoadableModule

# Installed, the packages lie beside this file. In a checkout they are in src.
if (_SOURCE := Path(__file__).resolve().parents[1] / "src").is_dir():
    sys.path.insert(0, str(_SOURCE))

from ProtonAcousticDoseLib.logic import ProtonAcousticDoseLogic
from ProtonAcousticDoseLib.self_test import ProtonAcousticDoseTest
from ProtonAcousticDoseLib.widget import ProtonAcousticDoseWidget
from protonverify_slicer.module import describe_module

__all__ = [
    "ProtonAcousticDose",
    "ProtonAcousticDoseLogic",
    "ProtonAcousticDoseTest",
    "ProtonAcousticDoseWidget",
]


class ProtonAcousticDose(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        describe_module(
            parent,
            "Proton-Acoustic Dose",
            "Turns the ultrasound that a proton beam raises into a 3D dose, and compares that with the plan. "
            "Choose a CT and recorded RF, or a plan or dose from which to simulate RF. "
            "Drag the probe to move it, and its rings to tilt it. Dose outside its box is not measured.",
        )
