"""The error that users are meant to read."""


class InputError(ValueError):
    """Input that cannot be used. The message says what was found, what was expected and what to do."""


def require_between(name: str, value: float, low: float, high: float) -> None:
    """Refuse a setting outside its closed range, NaN included."""
    if not low <= value <= high:
        raise InputError(f"{name} is {value:g}; give a value from {low:g} to {high:g}.")
