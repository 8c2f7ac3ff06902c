"""Build the objects that a config names."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from torch import nn

from imbtrain.data.classes import Classes
from imbtrain.data.table import suggest
from imbtrain.experiment.method import Component, Spec, as_spec
from imbtrain.functional import Resampled

_LIGHTNING = "lightning.pytorch"
_HOMES = {
    "network": ["imbtrain.models", "torch.nn"],
    "loss": ["imbtrain.losses", "torch.nn"],
    "sampler": ["imbtrain.samplers", "imbtrain.functional"],
    "resampler": ["imbtrain.functional"],
    "callbacks": ["imbtrain.callbacks", f"{_LIGHTNING}.callbacks", "imbtrain.losses"],
    "ensemble": ["imbtrain.ensembles", "imbtrain.models", "torch.nn"],
    "optimizer": ["torch.optim"],
    "decision": ["imbtrain.decision"],
    "trainer": [
        f"{_LIGHTNING}.{name}" for name in ("loggers", "strategies", "profilers", "plugins")
    ],
    "module": ["imbtrain.models", "imbtrain.losses", "torch.nn"],
    "datamodule": [],
}


def find(spec: Spec, role: str) -> Callable[..., Any]:
    """The class or function that ``spec`` uses, by short name or class path."""
    name = spec.get("use")
    if not isinstance(name, str):
        raise ValueError(f"{role} has the settings {list(spec)} but no name. Set {role}.use.")
    if "." in name:
        if str(Path.cwd()) not in sys.path:  # a console script does not look there by itself
            sys.path.append(str(Path.cwd()))
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(
                f"{role} names {name!r}, which cannot be imported: {error}. Write package.Class, "
                "for a package that is installed or in the current folder."
            ) from error
    for home in map(import_module, _HOMES[role]):
        if name in getattr(home, "__all__", vars(home)):
            return getattr(home, name)
    hint = suggest(name, import_module(_HOMES[role][0]).__all__) if _HOMES[role] else ""
    raise ValueError(f"{role} {name!r} is not known. {hint} For your own, write package.Class.")


def parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The arguments of ``target``, with those that it hands on to its bases."""
    found: dict[str, inspect.Parameter] = {}
    for owner in getattr(target, "__mro__", [target]):
        if owner is object or owner is nn.Module:
            break
        own = inspect.signature(owner).parameters
        named = {
            name: p for name, p in own.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }
        found = named | found
        if not any(p.kind == p.VAR_KEYWORD for p in own.values()):
            break
    return found


def check_arguments(spec: Spec, role: str) -> Callable[..., Any]:
    """What ``spec`` uses, if that takes its arguments. A user's own class checks them itself."""
    target, name = find(spec, role), spec["use"]
    known = parameters(target)
    for key in spec if "." not in name or name.startswith("imbtrain.") else ():
        if key not in (*known, "use"):
            raise ValueError(f"{role} {name} has no argument {key!r}. {suggest(key, known)}")
    return target


def prepare(
    component: Component,
    role: str,
    supplied: Mapping[str, Any] | None = None,
    classes: Classes | None = None,
) -> Callable[..., Any]:
    """The constructor with its arguments bound.

    Args:
        component: What the config says. An argument with a ``use`` of its own is built too.
        role: The config's key for it.
        supplied: Values for arguments of these names, unless the config gives them.
        classes: Lets ``counts`` go by class name.
    """
    spec = as_spec(component)
    target = check_arguments(spec, role)
    name, known = spec.pop("use"), parameters(target)
    if classes and isinstance(spec.get("counts"), dict):
        counts = spec["counts"].items()
        spec["counts"] = {classes.index(label, f"{role}.counts"): n for label, n in counts}
    arguments = {key: value for key, value in (supplied or {}).items() if key in known}
    arguments |= {key: build_nested(value, role, supplied, classes) for key, value in spec.items()}
    return partial(_construct, target, f"{role} {name}", **arguments)


def build(
    component: Component,
    role: str,
    supplied: Mapping[str, Any] | None = None,
    classes: Classes | None = None,
) -> Any:
    """:func:`prepare`, then call."""
    return prepare(component, role, supplied, classes)()


def build_nested(
    value: Any, role: str, supplied: Mapping[str, Any] | None = None, classes: Classes | None = None
) -> Any:
    """``value``, with any component in it built. A cleaning rule gives the rows that it keeps."""
    if isinstance(value, list):
        return [build_nested(item, role, supplied, classes) for item in value]
    if not (isinstance(value, dict) and "use" in value):
        return value
    if role == "ensemble":  # its members are built afresh, many times
        return prepare(value, role, supplied)
    built = build(value, role, supplied, classes)
    return built.source if isinstance(built, Resampled) else built


def by_name(value: Any, role: str) -> Any:
    """``value`` as a config would write it: classes by their names, and plain numbers."""
    if isinstance(value, Mapping):
        return {by_name(key, role): by_name(item, role) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [by_name(item, role) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, PathLike):
        return fspath(value)
    name = getattr(value, "__name__", "<")
    for candidate in (name, f"{getattr(value, '__module__', '')}.{name}"):
        with suppress(ValueError, KeyError):
            if find({"use": candidate}, role) is value:
                return candidate
    raise TypeError(
        f"{role} holds {value!r:.80}, which a saved run could not build again. Pass a name, or a "
        "class that a module defines at its top level, with any arguments as in "
        "{'use': FocalLoss, 'gamma': 1}."
    )


def foreign_names(value: Any, role: str) -> list[str]:
    """The names in a stored spec that are not plain modules of imbtrain or torch."""
    if isinstance(value, list):
        return [name for item in value for name in foreign_names(item, role)]
    if not isinstance(value, dict):
        return []
    names = foreign_names(list(value.values()), role)
    if "use" in value:
        package, _, name = str(value["use"]).rpartition(".")
        # The package is checked first, since importing it would already run its code.
        target = find(value, role) if package in ("", *_HOMES[role]) and ":" not in name else None
        if not (isinstance(target, type) and issubclass(target, nn.Module)):
            names.append(str(value["use"]))
    return names


def _construct(target: Callable[..., Any], what: str, /, *args: Any, **arguments: Any) -> Any:
    try:
        return target(*args, **arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what}: {error}") from error
