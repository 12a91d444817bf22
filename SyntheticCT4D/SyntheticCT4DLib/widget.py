"""The panel."""

from protonverify_slicer.panel import Panel
from SyntheticCT4DLib.logic import SyntheticCT4DLogic


class SyntheticCT4DWidget(Panel):
    logic_class = SyntheticCT4DLogic
