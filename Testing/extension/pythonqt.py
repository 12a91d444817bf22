"""Slicer's `qt` module for tests: real Qt objects from PySide6, held to the rules of Slicer's PythonQt.

Properties are attributes and never methods, C++ objects take no new attributes, a float given to an integer
property is floored, lists come back as tuples, a wrong signal signature makes `connect` return False, and an
exception in a slot does not reach the caller.
"""

import inspect
import math
import sys
import types

from PySide6 import QtCore, QtUiTools, QtWidgets

CUSTOM_WIDGETS = []


def wrapped(value):
    if isinstance(value, list):
        return tuple(map(wrapped, value))
    return Wrapper(value) if isinstance(value, QtCore.QObject) else value


def unwrapped(value):
    return value.qt_object if isinstance(value, Wrapper) else value


class Wrapper:
    def __init__(self, qt_object):
        vars(self)["qt_object"] = qt_object

    def _property(self, name):
        meta = self.qt_object.metaObject()
        index = meta.indexOfProperty("objectName" if name == "name" else name)
        return meta.property(index) if index >= 0 else None

    def __getattr__(self, name):
        if found := self._property(name):
            return wrapped(found.read(self.qt_object))
        method = getattr(self.qt_object, "exec" if name == "exec_" else name)
        if isinstance(method, QtCore.SignalInstance):
            method = method.emit
        return lambda *arguments: wrapped(method(*map(unwrapped, arguments)))

    def __setattr__(self, name, value):
        found = self._property(name)
        if found and found.typeName() == "int":
            value = math.floor(value)
        if not (found and found.write(self.qt_object, value)):
            raise AttributeError(f"{self.className()} has no property '{name}' that takes {value!r}")

    def className(self):
        return self.qt_object.metaObject().className()

    def connect(self, signature, slot):
        signature = getattr(self.qt_object, "SIGNALS", {}).get(signature, signature)
        if self.qt_object.metaObject().indexOfSignal(signature) < 0:
            return False
        parameters = inspect.signature(slot).parameters.values()
        takes_all = any(one.kind == one.VAR_POSITIONAL for one in parameters)

        def call(*arguments):
            try:
                slot(*(arguments if takes_all else arguments[: len(parameters)]))
            except Exception:
                sys.excepthook(*sys.exc_info())

        getattr(self.qt_object, signature.partition("(")[0]).connect(call)
        return True


class ClassWrapper:
    def __init__(self, kind):
        self._kind = kind

    def __call__(self, *arguments):
        made = self._kind(*map(unwrapped, arguments))
        if isinstance(made, QtUiTools.QUiLoader):
            for kind in CUSTOM_WIDGETS:
                made.registerCustomWidget(kind)
        return wrapped(made)

    def __getattr__(self, name):
        return getattr(self._kind, name)


def _qt_class(name):
    for module in (QtCore, QtWidgets, QtUiTools):
        if name.startswith("Q") and hasattr(module, name):
            return ClassWrapper(getattr(module, name))
    raise AttributeError(name)


qt = types.ModuleType("qt")
qt.__getattr__ = _qt_class
