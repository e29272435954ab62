"""Replacing attributes for a while, and putting back exactly what was there."""

import threading
from collections.abc import Callable
from functools import cache, wraps
from types import MethodType
from typing import Any

_lock = threading.Lock()


class Current[T](threading.local):
    """What this thread entered a swap with. Replacements behave as the originals while it is None."""

    value: T | None = None


class Swap[T]:
    """Replaces process-wide attributes while any thread is inside it.

    Each target is (owner, name, wrap), where `wrap(original, current)` makes the replacement. It wraps
    whatever is installed at the time, so other libraries' patches keep working.
    """

    def __init__(self, *targets: tuple[Any, str, Callable[[Any, Current[T]], Any]]) -> None:
        self.targets = [(owner, name, cache(wrap)) for owner, name, wrap in targets]
        self.current: Current[T] = Current()
        self.users = 0
        self.originals: list[tuple[Any, str, Any]] = []

    def __call__(self, value: T) -> "Scope[T]":
        return Scope(self, value)

    def held(self) -> "Scope[Any]":
        """Keep the replacements in place, and change nothing for this thread."""
        return Scope(self, self.current.value)


class Scope[T]:
    """One use of a swap. A class and not a generator, because every layer enters several per pass."""

    __slots__ = ("outer", "swap", "value")

    def __init__(self, swap: Swap[T], value: T) -> None:
        self.swap, self.value = swap, value
        self.outer: list[T | None] = []

    def __enter__(self) -> T:
        swap = self.swap
        with _lock:
            if not swap.users:
                for owner, name, wrap in swap.targets:
                    original = owner.__dict__[name]
                    setattr(owner, name, wrap(original, swap.current))
                    swap.originals.append((owner, name, original))
            swap.users += 1
        self.outer.append(swap.current.value)
        swap.current.value = self.value
        return self.value

    def __exit__(self, *exception: object) -> None:
        swap = self.swap
        swap.current.value = self.outer.pop()
        with _lock:
            swap.users -= 1
            while swap.originals and not swap.users:
                setattr(*swap.originals.pop())


def once[T](build: Callable[..., T]) -> Callable[..., T]:
    """`functools.cache`, except that two threads never get two results: each attribute has one swap."""
    results: dict[tuple[Any, ...], T] = {}
    return wraps(build)(lambda *key: results[key] if key in results else results.setdefault(key, build(*key)))


class Override:
    """Replaces a method of one object. Calling the override calls the method that it replaced."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self.owner, self.name, self.replacement = owner, name, replacement
        self.previous: Any = vars(owner).get(name)
        # A method that was only bound to the object, as by accelerate, is looked up anew, so that swaps reach it.
        self.method = name if self.previous is None else _name_in_class(owner, self.previous)
        vars(owner)[name] = replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.method is None:
            return self.previous(*args, **kwargs)
        return getattr(type(self.owner), self.method)(self.owner, *args, **kwargs)

    def undo(self) -> None:
        """Whatever has wrapped the replacement since stays, and keeps calling it."""
        if vars(self.owner).get(self.name) != self.replacement:
            return
        if self.previous is None:
            del vars(self.owner)[self.name]
        else:
            vars(self.owner)[self.name] = self.previous


def _name_in_class(owner: Any, function: Any) -> str | None:
    is_bound = isinstance(function, MethodType) and function.__self__ is owner
    name = getattr(function, "__name__", "")
    return name if is_bound and function.__func__ is getattr(type(owner), name, None) else None
