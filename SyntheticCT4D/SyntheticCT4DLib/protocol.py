"""The protocol as a text node, which Slicer's Texts module edits."""

from pathlib import Path

import protonverify
from protonverify.io.tables import read_lines
from protonverify_slicer.scene import KIND, Node, add_node

TEMPLATE = Path(protonverify.__file__).with_name("protocol.toml")  # its reader would load numba


def add_protocol(path: Path = TEMPLATE) -> Node:
    text = "\n".join(read_lines(path))
    node = add_node("vtkMRMLTextNode", path.stem.capitalize())
    node.SetAttribute(KIND, "protocol")
    node.SetText(text)
    node.SetForceCreateStorageNode(True)
    return node


def export_protocol(node: Node, stem: Path) -> Path:
    stem.write_text(node.GetText(), "utf-8")
    return stem
