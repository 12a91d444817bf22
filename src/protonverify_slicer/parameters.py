"""A module's state, kept in its parameter node so that it is saved with the scene."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from protonverify.core.errors import InputError
from protonverify_slicer.scene import Node

FORMAT_VERSION = 1
_VERSION = "format_version"


class Parameter:
    name: str

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name


class Setting(Parameter):
    """Any value that JSON can hold."""

    def __init__(self, default: Any, choices: tuple[str, ...] = ()) -> None:
        self.default, self.choices = default, choices

    def __get__(self, parameters: "Parameters", owner: type) -> Any:
        stored = parameters.node.GetAttribute(f"ProtonVerify.{self.name}")
        return self.default if stored is None else json.loads(stored)

    def __set__(self, parameters: "Parameters", value: Any) -> None:
        if self.choices and value not in self.choices:
            raise InputError(f"{self.name} is '{value}'; choose from: {', '.join(self.choices)}.")
        parameters.node.SetAttribute(f"ProtonVerify.{_VERSION}", str(FORMAT_VERSION))
        parameters.node.SetAttribute(f"ProtonVerify.{self.name}", json.dumps(value))


class Reference(Parameter):
    """A node. An input also has a title for messages, and a way to write it for a command to read."""

    def __init__(self, title: str = "", export: Callable[[Any, Path], Path] | None = None) -> None:
        self.title, self.export = title, export

    def nodes(self, parameters: "Parameters") -> list[Node]:
        count = parameters.node.GetNumberOfNodeReferences(self.name)
        return list(filter(None, (parameters.node.GetNthNodeReference(self.name, n) for n in range(count))))

    def __get__(self, parameters: "Parameters", owner: type) -> Any:
        return next(iter(self.nodes(parameters)), None)

    def __set__(self, parameters: "Parameters", value: Node | list[Node] | None) -> None:
        nodes = list(value) if isinstance(value, list | tuple) else [value] if value else []
        if nodes != self.nodes(parameters):
            modifying = parameters.node.StartModify()
            parameters.node.SetAttribute(f"ProtonVerify.{_VERSION}", str(FORMAT_VERSION))
            parameters.node.RemoveNodeReferenceIDs(self.name)
            for node in nodes:
                parameters.node.AddNodeReferenceID(self.name, node.GetID())
            parameters.node.Modified()
            parameters.node.EndModify(modifying)


class References(Reference):
    """A list of nodes; one node may be given for a list of one."""

    def __get__(self, parameters: "Parameters", owner: type) -> Any:
        return self.nodes(parameters)


class Parameters:
    """A view of the node. A misspelt name raises, where it would otherwise be set and never read."""

    node: Node

    def __init__(self, node: Node) -> None:
        vars(self)["node"] = node

    @classmethod
    def declared(cls) -> dict[str, Any]:
        members = (member for kind in cls.__mro__ for member in vars(kind).values())
        return {member.name: member for member in members if isinstance(member, Parameter)}

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.declared():
            raise AttributeError(
                f"There is no parameter '{name}'. Choose from: {', '.join(self.declared())}."
            )
        super().__setattr__(name, value)

    def update(self, **values: Any) -> None:
        modifying = self.node.StartModify()
        try:
            for name, value in values.items():
                setattr(self, name, value)
        finally:
            self.node.EndModify(modifying)

    def require_readable(self) -> None:
        if int(self.node.GetAttribute(f"ProtonVerify.{_VERSION}") or 0) > FORMAT_VERSION:
            raise InputError("This scene was saved by a later ProtonVerify. Upgrade the extension to run it.")


def numbers_in(text: str, what: str) -> list[float]:
    """Commas part them, unless there are spaces or semicolons; then one between digits is a decimal comma."""
    parts = re.split(r"[;\s]+|,\s+" if re.search(r"[;\s]", text.strip()) else ",", text.strip())
    try:
        return [float(part.strip(",").replace(",", ".")) for part in parts if part.strip(",")]
    except ValueError as error:
        raise InputError(f"The {what} are '{text}'; give numbers such as 20, 90.") from error
