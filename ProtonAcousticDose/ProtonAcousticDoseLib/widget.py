"""The panel, which also keeps the imaged box with the probe as that is dragged."""

from typing import Any

import vtk

from ProtonAcousticDoseLib.logic import ProtonAcousticDoseLogic
from ProtonAcousticDoseLib.probe import draw_box
from protonverify_slicer.panel import Panel


class ProtonAcousticDoseWidget(Panel):
    logic_class = ProtonAcousticDoseLogic
    _probe: Any = None

    def setup(self) -> None:
        super().setup()
        self.connect(self.ui.placeProbeButton, "clicked()", self._place_probe)
        self.connect(self.ui.adjustProbeButton, "clicked()", self.logic.show_probe)
        self.connect(self.ui.target, "activated(int)", self._place_first_probe)

    def _place_probe(self) -> None:
        self.logic.place_probe()
        self.logic.show_probe()

    def _place_first_probe(self) -> None:
        if not self.logic.parameters.probe:
            self._place_probe()

    def show_parameters(self, parameters: Any) -> None:
        super().show_parameters(parameters)
        if parameters.probe is not self._probe:
            self.removeObservers(self._draw_box)
            self._probe = probe = parameters.probe
            if probe:
                for event in (
                    vtk.vtkCommand.ModifiedEvent,
                    probe.PointModifiedEvent,
                    probe.TransformModifiedEvent,
                ):
                    self.addObserver(probe, event, self._draw_box)
                self._draw_box()

    def _draw_box(self, *_: Any) -> None:
        if self._probe.GetIsPlaneValid():
            draw_box(self._probe)
