"""Importing this makes the `slicer-core` wheel look to a module like the application.

The scene, its nodes and the module logics are Slicer's own. What stands in for the application's Python
is only as much as the modules use.
"""

import importlib.metadata
import os
import sys
import tempfile
import types
import unittest
from pathlib import Path

os.environ["QT_QPA_PLATFORM"] = "offscreen"

import node_widgets
import slicer
import vtk
from packaging.requirements import Requirement
from PySide6.QtWidgets import QApplication

import pythonqt

sys.modules["qt"] = pythonqt.qt
pythonqt.CUSTOM_WIDGETS += node_widgets.ALL
_qt_application = QApplication([])
_temporary = tempfile.TemporaryDirectory()

slicer.mrmlScene = scene = slicer.vtkMRMLScene()
scene.SetCacheManager(_cache := slicer.vtkCacheManager())
scene.SetDataIOManager(_io := slicer.vtkDataIOManager())
_io.SetCacheManager(_cache)
_cache.SetRemoteCacheDirectory(_temporary.name + "/cache")
_application_logic = slicer.vtkSlicerApplicationLogic()
_application_logic.SetMRMLScene(scene)
_application_logic.SetSliceLogics(_slice_logics := vtk.vtkCollection())
_logics = {}
for _name in (
    "Colors",
    "Volumes",
    "Models",
    "Markups",
    "Plots",
    "Tables",
    "Texts",
    "Segmentations",
    "Sequences",
):
    _logic = _logics[_name] = {
        "Colors": slicer.vtkSlicerColorLogic,
        "Segmentations": slicer.vtkSlicerSegmentationsModuleLogic,
    }.get(_name, getattr(slicer, f"vtkSlicer{_name}Logic", None))()
    _logic.SetMRMLApplicationLogic(_application_logic)
    _application_logic.SetModuleLogic(_name, _logic)
    _logic.SetMRMLScene(scene)
_application_logic.SetColorLogic(_logics["Colors"])
(_layout_logic := slicer.vtkMRMLLayoutLogic()).SetMRMLScene(scene)


def _process_events():
    """As the layout manager does, give each new slice view its logic."""
    for node in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
        if not _application_logic.GetSliceLogic(node):
            logic = slicer.vtkMRMLSliceLogic()
            logic.SetMRMLApplicationLogic(_application_logic)
            logic.SetMRMLScene(scene)
            logic.SetSliceNode(node)
            _slice_logics.AddItem(logic)
    _qt_application.processEvents()


slicer.app = types.SimpleNamespace(
    applicationName="Slicer",
    temporaryPath=_temporary.name,
    applicationLogic=lambda: _application_logic,
    layoutManager=lambda: types.SimpleNamespace(layoutLogic=lambda: _layout_logic),
    processEvents=_process_events,
    testingEnabled=lambda: True,
    connect=lambda signal, _: signal == "startupCompleted()",
)
slicer.modules = types.SimpleNamespace(sequences=types.SimpleNamespace(showSequenceBrowser=lambda _: True))


class Logic:
    def __init__(self):
        self.moduleName = type(self).__name__.removesuffix("Logic")

    def getParameterNode(self):
        if not (node := scene.GetSingletonNode(self.moduleName, "vtkMRMLScriptedModuleNode")):
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag(self.moduleName)
            scene.AddNode(node)
        return node


class Widget:
    def __init__(self, parent):
        self.moduleName = type(self).__name__.removesuffix("Widget")
        self.parent, self.layout = parent, parent.layout()

    def setup(self):
        pass

    def resourcePath(self, name):
        return str(Path(sys.modules[self.moduleName].__file__).parent / "Resources" / name)


class Module:
    def __init__(self, parent):
        self.parent = parent


def _is_installed(requirement):
    return any(
        one.version in requirement.specifier
        for one in importlib.metadata.distributions(name=requirement.name)
    )


def _add_submodule(name, **members):
    module = sys.modules[f"slicer.{name}"] = types.ModuleType(f"slicer.{name}")
    vars(module).update(members)
    setattr(slicer, name, module)


_add_submodule(
    "ScriptedLoadableModule",
    ScriptedLoadableModule=Module,
    ScriptedLoadableModuleLogic=Logic,
    ScriptedLoadableModuleWidget=Widget,
    ScriptedLoadableModuleTest=unittest.TestCase,
)
_add_submodule(
    "packaging",
    Requirement=Requirement,
    load_requirements=lambda path: list(map(Requirement, Path(path).read_text().split())),
    pip_check=_is_installed,
)


def reload_scene(path):
    """Save, close and load."""
    assert scene.WriteToMRB(str(path))
    scene.Clear()
    assert scene.ReadFromMRB(str(path))
