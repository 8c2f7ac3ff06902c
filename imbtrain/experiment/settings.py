"""Settings as Python code gives them: dicts, dataclasses and classes."""

from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from imbtrain.data.options import CostOptions
from imbtrain.data.table import suggest
from imbtrain.experiment.components import by_name


def as_options(given: Any, kind: Any, role: str) -> Any:
    if not isinstance(given, Mapping | kind | None):
        example = "{'fp': 1, 'fn': 20}" if kind is CostOptions else "{'drop': ['id']}"
        raise TypeError(f"{role} is a {type(given).__name__}. Pass a dict, such as {example}.")
    values, known = by_name(as_dict(given), role), [field.name for field in fields(kind)]
    for key in values.keys() - known:
        raise ValueError(f"{role} has no setting {key!r}. {suggest(key, known)}")
    return kind(**values)


def as_dict(part: Any) -> dict[Any, Any]:
    if is_dataclass(part) and not isinstance(part, type):
        return asdict(part)
    if isinstance(part, list):
        raise TypeError("A list of parts has no single arguments. Set the whole list.")
    return dict(part or {}) if isinstance(part, Mapping | None) else {"use": part}
