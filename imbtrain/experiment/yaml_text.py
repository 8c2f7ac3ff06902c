"""Settings as YAML text, read within limits and written so that they read back the same."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from imbtrain.data.options import LISTS, CostOptions, DataOptions
from imbtrain.experiment.method import COMPONENTS, Method, as_spec

MAX_YAML_DEPTH = 30
MAX_YAML_VALUES = 2_000_000
MAX_YAML_ALIASES = 200
_NOT_REPEATED = ("out", "overwrite", "show_mistakes")


def dump_yaml(method: Method, data: DataOptions, costs: CostOptions, seed: int) -> str:
    """YAML that repeats a fit from any folder, into a new output folder."""
    paths: dict[str, Any] = {
        name: str(Path(path).expanduser().resolve())
        for name in ("path", "val_path", "test_path")
        if (path := getattr(data, name))
    }
    settings = {key: value for key, value in asdict(method).items() if key not in _NOT_REPEATED}
    if isinstance(encoder := settings["encoder"], dict):
        settings["encoder"] = {key: _absolute(value) for key, value in encoder.items()}
    settings |= {"data": asdict(replace(data, **paths)), "costs": asdict(costs), "seed": seed}
    for group in (settings["data"], settings["costs"], settings):
        for name in [name for name, value in group.items() if value in (None, [], {})]:
            if name != "patience":
                del group[name]
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _absolute(name: Any) -> Any:
    """A folder's whole path, and any other value as it is."""
    is_folder = isinstance(name, str) and Path(name).expanduser().is_dir()
    return str(Path(name).expanduser().resolve()) if is_folder else name


def with_settings(text: str, settings: dict[str, Any]) -> str:
    """A config with some keys replaced. Those under ``data`` are added to."""
    old = yaml.load(text, _Loader) or {}
    new = old | settings | {"data": old.get("data", {}) | settings.get("data", {})}
    return yaml.dump(new, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def load_yaml(text: str) -> Any:
    """A config file's contents or a flag's value."""
    _check_size(text)
    value = yaml.load(text, _Loader)
    if isinstance(value, dict):  # so that a flag can add arguments to a name in a file
        for part in COMPONENTS:
            if isinstance(value.get(part), str):
                value[part] = as_spec(value[part])
        if isinstance(data := value.get("data"), dict):
            data |= {k: [v] for k, v in data.items() if k in LISTS and not isinstance(v, list)}
    return value


def read_config(path: str) -> str:
    """A UTF-8 config file as YAML in ASCII, which means the same under any system's encoding."""
    try:
        settings = load_yaml(Path(path).expanduser().read_text("utf-8-sig")) or {}
    except (UnicodeError, yaml.YAMLError) as error:
        raise ConfigError(f"{path} is not YAML in UTF-8: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} holds no settings. Write lines such as 'seed: 1'.")
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False)


def _check_size(text: str) -> None:
    """Count values as aliases would repeat them, without building any."""
    open_nodes: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    values = aliases = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            anchored[event.anchor] = MAX_YAML_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            anchored[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values, aliases = values + anchored.get(event.anchor, 0), aliases + 1
        values += 1
        if (
            len(open_nodes) > MAX_YAML_DEPTH
            or values > MAX_YAML_VALUES
            or aliases > MAX_YAML_ALIASES
        ):
            raise ConfigError(
                f"The config is over a limit: {MAX_YAML_DEPTH} levels of nesting, "
                f"{MAX_YAML_ALIASES} aliases or {MAX_YAML_VALUES:,} values. Simplify it."
            )


class ConfigError(Exception):
    """Not a ValueError, which jsonargparse would take as a cue to try another reading."""


class _Loader(yaml.SafeLoader):
    """Reads yes, no, on, off, dates and 007 as text, 1e-3 as a number, and no key twice."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise ConfigError(
                    f"The config sets {key.value!r} again on line {key.start_mark.line + 1}. "
                    "Keep one of the two."
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that :class:`_Loader` or another reader would take for something else."""


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(\d+\.\d*|\.\d+|(\d+\.?\d*|\.\d+)[eE][-+]?\d+)",
    "merge": r"<<",
}.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(
            f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None
        )
