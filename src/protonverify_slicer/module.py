"""What Slicer shows of a module before it is opened."""

from typing import Any

import qt
import slicer

from protonverify_slicer.views import register_layouts, wake_legends


def describe_module(module: Any, title: str, help_text: str) -> None:
    module.title = title
    module.categories = ["Radiotherapy"]
    module.dependencies = ["Colors", "Markups", "Models", "Plots", "Segmentations", "Sequences", "Tables"]
    module.contributors = ["The ProtonVerify project"]
    module.helpText = (
        f"<p>{help_text}</p><p>To try it, press <b>Load sample</b> and then <b>Apply</b>.</p>"
        "<p><b>For research only; not a medical device.</b></p>"
    )
    module.acknowledgementText = (
        "The shipped networks learnt from phantoms and from CTs of The Cancer Imaging Archive."
    )
    slicer.app.connect("startupCompleted()", register_layouts)
    slicer.mrmlScene.AddObserver(
        slicer.mrmlScene.EndImportEvent, lambda *_: qt.QTimer.singleShot(0, wake_legends)
    )
