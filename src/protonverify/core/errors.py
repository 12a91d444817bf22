"""The error that users are meant to read."""

from pathlib import Path


class InputError(ValueError):
    """Input that cannot be used. The message says what was found, what was expected and what to do."""


def require_between(name: str, value: float, low: float, high: float) -> None:
    """Refuse a setting outside its closed range, NaN included."""
    if not low <= value <= high:
        raise InputError(f"{name} is {value:g}; give a value from {low:g} to {high:g}.")


def require_readable_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(f"{path} was written by a later ProtonVerify. Upgrade to read it.")
