"""Stand-ins for the CTK and MRML widgets, which only the application has."""

from PySide6.QtCore import Property, Qt, Signal
from PySide6.QtWidgets import QWidget


def stored(kind, name, default):
    return Property(
        kind,
        lambda self: vars(self).get(f"_{name}", default),
        lambda self, value: setattr(self, f"_{name}", value),
    )


class ctkCollapsibleButton(QWidget):
    text = stored(str, "text", "")
    collapsed = stored(bool, "collapsed", False)


class qMRMLNodeComboBox(QWidget):
    activated = Signal()
    SIGNALS = {"nodeActivated(vtkMRMLNode*)": "activated()"}  # noqa: RUF012
    nodeTypes = stored("QStringList", "nodeTypes", [])
    showChildNodeTypes = stored(bool, "showChildNodeTypes", True)
    _scene = _current = None
    _attribute = ()

    def setMRMLScene(self, scene):
        self._scene = scene

    def addAttribute(self, node_type, name, value):
        self._attribute = (node_type, name, value)

    def _nodes(self):
        def listed(node):
            if (
                self._attribute
                and node.IsA(self._attribute[0])
                and node.GetAttribute(self._attribute[1]) != self._attribute[2]
            ):
                return False
            return any(
                node.IsA(kind) if self.showChildNodeTypes else node.GetClassName() == kind
                for kind in self.nodeTypes
            )

        return list(filter(listed, self._scene.GetNodes())) if self._scene else []

    def currentNode(self):
        return self._current if self._current in self._nodes() else None

    def setCurrentNode(self, node):
        self._current = node

    def choose(self, node):
        """As a user would."""
        assert node is None or node in self._nodes()
        self._current = node
        self.activated.emit()


class qMRMLCheckableNodeComboBox(qMRMLNodeComboBox):
    checkedNodesChanged = Signal()
    _checked = frozenset()

    def checkedNodes(self):
        return [node for node in self._nodes() if node in self._checked]

    def uncheckedNodes(self):
        return [node for node in self._nodes() if node not in self._checked]

    def setCheckState(self, node, state):
        self._checked = self._checked | {node} if state == Qt.Checked else self._checked - {node}
        self.checkedNodesChanged.emit()


ALL = [ctkCollapsibleButton, qMRMLNodeComboBox, qMRMLCheckableNodeComboBox]
