"""Long loops announce their progress to whoever listens; without a listener they are silent."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias, TypeVar

Item = TypeVar("Item")
Listener: TypeAlias = Callable[[str, int, int], None]  # stage, steps done, steps in all

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def _announce(name: str, done: int, total: int) -> None:
    for listener in _listeners.get():
        listener(name, done, total)


def track(name: str, items: Collection[Item]) -> Iterator[Item]:
    """Yield the items as the steps of a stage. Leaving the loop early ends the stage."""
    try:
        for done, item in enumerate(items):
            _announce(name, done, len(items))
            yield item
    finally:
        _announce(name, len(items), len(items))


@contextmanager
def stage(name: str) -> Iterator[None]:
    """A stage of one step."""
    yield from track(name, [None])
