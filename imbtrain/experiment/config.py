"""What a config file or the command line can say. Light enough to load for ``--help``."""

import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from imbtrain.data.options import LISTS, CostOptions, DataOptions

# A name, or a mapping with that name under "use" beside the constructor's arguments.
Component = dict[str, Any] | str
Spec = dict[str, Any]

COMPONENTS = (
    "network",
    "module",
    "datamodule",
    "loss",
    "sampler",
    "ensemble",
    "optimizer",
    "decision",
    "resampler",
    "callbacks",
)
MAX_YAML_DEPTH = 30
MAX_YAML_VALUES = 2_000_000
MAX_YAML_ALIASES = 200


@dataclass
class Method:
    """How to train and decide. With no part named, it is the default ``TableModel``.

    Args:
        network: MLP, or an nn.Module's class path.
        loss: Such as FocalLoss, LogitAdjustedLoss or CostWeightedCrossEntropy.
        sampler: Such as UnderSampler, BalancedSampler or SMOTESampler.
        resampler: One or more functions applied once to the training rows, such as smote_enn.
        callbacks: Such as EmbeddingSMOTE, or any of Lightning's.
        ensemble: TableModel, Bagging, RUSBoost, AdaOUBoost or Stacking.
        optimizer: One of torch.optim. By default AdamW at a rate of 0.003.
        module: A LightningModule's class path, in place of network, loss and optimizer.
        head: The submodule of that module which gives the logits, if it cannot be told.
        decision: MinExpectedCost, Budget, BestThreshold or RecallFloor.
        trainer: Options for Lightning's Trainer, such as --trainer.devices 2.
        patience: Stop after this many validations with no gain; null never stops early.
    """

    network: Component | None = None
    loss: Component | None = None
    sampler: Component | None = None
    resampler: list[Component] | Component | None = None
    callbacks: list[Component] | Component | None = None
    ensemble: Component | None = None
    optimizer: Component | None = None
    module: Component | None = None
    head: str | None = None
    decision: Component | None = None
    trainer: dict[str, Any] | None = None
    patience: int | None = 8

    def named(self, *parts: str) -> list[str]:
        """Those of ``parts`` that are set."""
        return [part for part in parts if getattr(self, part)]


@dataclass
class Experiment(Method):
    """A method, with the data and costs to use it on.

    Args:
        data: The table.
        costs: What mistakes cost. By default the inverse of the actual class's share.
        seed: Fixes the splits, the starting weights and every draw.
        out: The folder to write. By default a new one under runs/.
        overwrite: Replace an earlier result in that folder.
        bias_variance: Retrain this many times to split the error into bias and variance.
    """

    data: DataOptions = field(default_factory=DataOptions)
    costs: CostOptions = field(default_factory=CostOptions)
    seed: int = 0
    out: str | None = None
    overwrite: bool = False
    bias_variance: int = 0


@dataclass
class FitConfig(Experiment):
    """Train a model, score it on test rows, and save it as a run.

    Args:
        datamodule: A LightningDataModule's class path, in place of data.
    """

    datamodule: Component | None = None


@dataclass
class CompareConfig(Experiment):
    """Try several methods on the same folds, and say which to use.

    Args:
        methods: Names of built-in methods, or a mapping from a name to its settings.
        folds: The number of folds.
    """

    methods: list[str] | dict[str, dict[str, Any] | None] | None = None
    folds: int = 5


def as_spec(component: Component) -> Spec:
    return {"use": component} if isinstance(component, str) else dict(component)


def as_specs(components: list[Component] | Component | None) -> list[Spec]:
    listed = components if isinstance(components, list) else [components]
    return [as_spec(component) for component in listed if component]


def repeatable(config: Experiment) -> str:
    """YAML that repeats ``config`` from any folder, into a new output folder."""
    paths: dict[str, Any] = {
        name: str(Path(path).expanduser().resolve())
        for name in ("path", "val_path", "test_path")
        if (path := getattr(config.data, name))
    }
    settings = asdict(replace(config, data=replace(config.data, **paths)))
    del settings["out"], settings["overwrite"]
    for group in (settings["data"], settings["costs"], settings):
        for name in [name for name, value in group.items() if value in (None, [], {})]:
            if name != "patience":
                del group[name]
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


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
