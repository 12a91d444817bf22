"""Adding nodes to the scene, and filing them under a study."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import slicer

Node: TypeAlias = Any
KIND = "ProtonVerify.Kind"  # the attribute by which selectors tell plans, RF and scans from other nodes


def add_node(kind: str, name: str) -> Node:
    return slicer.mrmlScene.AddNewNodeByClass(kind, slicer.mrmlScene.GenerateUniqueName(name))


def nodes_of(kind: str) -> list[Node]:
    scene = slicer.mrmlScene
    return [scene.GetNthNodeByClass(n, kind) for n in range(scene.GetNumberOfNodesByClass(kind))]


def browser_of(node: Node) -> Node | None:
    """The browser that plays a sequence, or whose proxy a node is."""
    for browser in nodes_of("vtkMRMLSequenceBrowserNode"):
        if browser.IsProxyNodeID(node.GetID()) or browser.IsSynchronizedSequenceNodeID(node.GetID(), True):
            return browser
    return None


def as_sequence(node: Node) -> Node:
    """A proxy stands for its whole sequence; any other node for itself."""
    browser = browser_of(node)
    return (browser and browser.GetSequenceNode(node)) or node


def as_shown(node: Node) -> Node:
    """A sequence's proxy, which alone has a parent transform and a place in a study."""
    browser = node.IsA("vtkMRMLSequenceNode") and browser_of(node)
    return (browser and browser.GetProxyNode(node)) or node


def ancestor_at(node: Node, level: str) -> int:
    """The subject hierarchy item of the node's "Patient" or "Study", or zero."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    item = hierarchy.GetItemByDataNode(as_shown(node))
    return item and hierarchy.GetItemAncestorAtLevel(item, level)


def new_study(subject: str) -> int:
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    return hierarchy.CreateStudyItem(
        hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), subject), "Sample"
    )


@contextmanager
def filed(beside: Node | None, folder_name: str = "", subject: str = "") -> Iterator[None]:
    """Nodes that the block adds go under the study of `beside`, or of a new subject; if it fails, they go."""
    before = {node.GetID() for node in nodes_of("vtkMRMLNode")}

    def added() -> list[Node]:
        return [
            one for one in nodes_of("vtkMRMLNode") if one.GetID() not in before and not one.GetSingletonTag()
        ]

    try:
        yield
    except BaseException:
        for node in filter(slicer.mrmlScene.IsNodePresent, added()):
            slicer.mrmlScene.RemoveNode(node)
        raise
    if not added():
        return
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    study = new_study(subject) if subject else beside and ancestor_at(beside, "Study")
    parent = study or hierarchy.GetSceneItemID()
    if folder_name:
        parent = hierarchy.CreateFolderItem(parent, hierarchy.GenerateUniqueItemName(folder_name))
    for node in added():
        if node.IsA("vtkMRMLPlotChartNode") or (node.IsA("vtkMRMLStorableNode") and _is_listed(node)):
            hierarchy.SetItemParent(
                hierarchy.GetItemByDataNode(node) or hierarchy.CreateItem(parent, node), parent
            )
        if study and node.GetAttribute(
            "DicomRtImport.DoseVolume"
        ):  # SlicerRT looks for the unit on the study
            for name, value in (("DicomRtImport.DoseUnitName", "Gy"), ("DicomRtImport.DoseUnitValue", "1")):
                hierarchy.SetItemAttribute(study, name, hierarchy.GetItemAttribute(study, name) or value)


def _is_listed(node: Node) -> bool:
    return not (node.GetHideFromEditors() or node.IsA("vtkMRMLSequenceNode") or node.IsA("vtkMRMLColorNode"))
