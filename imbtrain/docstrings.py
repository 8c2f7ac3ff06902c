"""Describe an argument once, and show it in the docstring of everything that takes it."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable[..., Any])

_ARGS = re.compile(r"^Args:\n((?: {4}.*\n)+)", re.MULTILINE)
_ENTRY = re.compile(r"^ {4}(\w+): (.*(?:\n {5}.*)*)", re.MULTILINE)
_AFTER_ARGS = re.compile(r"\n(?=(?:Returns|Raises|Attributes|Reference|Example):\n)|\Z")


def fill_args(*sources: Callable[..., Any] | Mapping[str, str]) -> Callable[[T], T]:
    """A decorator that adds to ``Args`` the parameters that a docstring leaves out.

    Args:
        sources: Functions and classes that describe them, or glossaries from a name to its
            description. The first one that has a name wins.

    Example:
        >>> @fill_args({"x": "Rows.", "y": "Labels."})
        ... def count(x):
        ...     "Count the rows."
        >>> count.__doc__.splitlines()
        ['Count the rows.', '', 'Args:', '    x: Rows.']
    """

    def fill(target: T) -> T:
        if target.__doc__:  # python -OO strips it
            known: dict[str, str] = {}
            for source in reversed((target, *sources)):
                known |= source if isinstance(source, Mapping) else _described(source)
            # A class's own signature can be that of its __new__.
            function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
            names = [name for name in inspect.signature(function).parameters if name in known]
            section = "Args:\n" + "".join(f"    {name}: {known[name]}\n" for name in names)
            text = _text(target)
            if own := _ARGS.search(text):
                target.__doc__ = text.replace(own[0], section)
            else:
                target.__doc__ = _AFTER_ARGS.sub(lambda at: f"\n{section}{at[0]}", text, count=1)
        return target

    return fill


def _text(documented: object) -> str:
    return inspect.cleandoc(documented.__doc__ or "").rstrip() + "\n"


def _described(documented: object) -> dict[str, str]:
    section = _ARGS.search(_text(documented))
    return dict(_ENTRY.findall(section[1])) if section else {}
