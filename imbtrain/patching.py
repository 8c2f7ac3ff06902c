"""Reach into a method of a user's module for a while, and leave no trace.

The patch is an attribute of the instance. ``torch.compile`` notices one, whereas it misses a hook
that is added after compiling.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any


class MethodPatch:
    """While applied, ``module.name(...)`` goes through ``around(original, ...)``.

    Patches of one method stack, and may come off in any order. Apply the same one again in each
    step, so that compiled code need not be compiled anew.
    """

    def __init__(self, module: Any, name: str, around: Callable[..., Any]) -> None:
        self.module, self.name, self.original = module, name, getattr(module, name)
        self.is_applied = False

        def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if owner is not module:  # a copy that was taken while the patch was on
                return getattr(type(owner), name)(owner, *args, **kwargs)
            if self.is_applied:
                return around(self.original, *args, **kwargs)
            return self.original(*args, **kwargs)

        # Lightning reads the signature of a step through one __wrapped__.
        plain = inspect.unwrap(self.original)
        vars(method).update(patch=self, __wrapped__=getattr(plain, "__func__", plain))
        # Bound and named, so that deepcopy and pickle give the copy a method of its own.
        method.__name__ = name
        self._method, self._is_stacked = MethodType(method, module), False

    def apply(self) -> "MethodPatch":
        if not self._is_stacked:
            attributes = vars(self.module)
            if (current := getattr(self.module, self.name)) != self.original:
                self.original = current  # compiled code knows the old one by its identity
            self._replaced = attributes.get(self.name)
            attributes[self.name] = self._method
        self.is_applied = self._is_stacked = True
        return self

    def remove(self) -> None:
        self.is_applied, attributes = False, vars(self.module)
        while (top := _patch_behind(attributes.get(self.name))) and not top.is_applied:
            top._is_stacked = False
            if top._replaced is None:
                del attributes[self.name]
            else:
                attributes[self.name] = top._replaced

    __enter__ = apply

    def __exit__(self, *_: object) -> None:
        self.remove()


def _patch_behind(method: object) -> MethodPatch | None:
    patch = getattr(method, "patch", None)
    # functools.wraps copies the attribute to other people's wrappers.
    return patch if isinstance(patch, MethodPatch) and patch._method is method else None
