"""Every public docstring stands alone: all its arguments, their shapes, and an example."""

import dataclasses
import inspect
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import imbtrain
from imbtrain.docstrings import fill_args

MODULES = """functional functional.metrics metrics metrics.plots samplers callbacks losses decision
    embedding data ensembles models experiment""".split()  # noqa: SIM905

# Keywords that belong to someone else's code, and so cannot be listed.
FOREIGN_KEYWORDS = {
    "Decider.export": "the inputs of the user's network",
    "Decider.forward": "the inputs of the user's network",
    "Resampled.then": "the arguments of the function that the user passes",
    "Trainer": "transformers.Trainer's own arguments",
}
# Methods that only the package calls. The manual omits them.
INTERNAL = {
    "AdaptiveSampler.learn",
    "Callback.on_after_setup",
    "EmbeddingOversampling.attach",
    "EmbeddingOversampling.saved",
    "Replica.adopt_seed",
    "Replica.suggest_seed",
    "Run.checked_logits",
    "Run.parts_of",
    "Scorer.calibrate",
    "Scorer.scarce_action",
    "Scorer.scores",
    "Scorer.table_logits",
}
# Other overrides of a framework's methods are hooks, which the framework calls and documents.
CALLED_BY_USERS = {"forward", "update", "plot", "set_epoch"}
DEFERRAL = re.compile(r"(arguments|options) (are|is) th|: Those of |\b[Aa]s for (:class|:func|the)")
SHAPE = re.compile(r"``\([^`]*\)``")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("imbtrain")


def exports():
    found = []
    for module in (imbtrain, *(import_module(f"imbtrain.{name}") for name in MODULES)):
        home = module.__name__
        own = [n for n, value in vars(module).items() if getattr(value, "__module__", "") == home]
        names = getattr(module, "__all__", own)
        found += [getattr(module, name) for name in names if not name.startswith("_")]
    if find_spec("transformers") and find_spec("accelerate"):
        found.append(import_module("imbtrain.integrations.huggingface").Trainer)
    return list(dict.fromkeys(filter(callable, found)))


def parameters(thing):
    is_built_by_init = isinstance(thing, type) and not issubclass(thing, tuple)
    found = inspect.signature(thing.__init__ if is_built_by_init else thing).parameters
    return {name: parameter for name, parameter in found.items() if name != "self"}


def methods(cls):
    """Those that take arguments. An override with no docstring shows the one it overrides."""
    foreign = {name for base in cls.__mro__ if not is_ours(base) for name in vars(base)}
    for name in set(dir(cls)) - (foreign - CALLED_BY_USERS):
        owners = [base for base in cls.__mro__ if name in vars(base) and is_ours(base)]
        if name.startswith("_") or not owners or not inspect.isroutine(getattr(cls, name)):
            continue
        owner = next((base for base in owners if getattr(base, name).__doc__), owners[0])
        method = getattr(owner, name)
        if is_ours(method) and parameters(method) and method.__qualname__ not in INTERNAL:
            yield method


PUBLIC = {thing.__qualname__: thing for thing in exports()}
USERS = {}  # the exported classes that have each method
for exported in filter(inspect.isclass, exports()):
    for method in methods(exported):
        PUBLIC[method.__qualname__] = method
        USERS.setdefault(method.__qualname__, []).append(exported)

every_name = pytest.mark.parametrize("name", sorted(PUBLIC))


def section(thing, title):
    text = inspect.cleandoc(thing.__doc__ or "") + "\n"
    found = re.search(rf"^{title}:\n((?:(?: .*)?\n)+)", text, re.MULTILINE)
    return found[1] if found else ""


def described(thing):
    is_record = dataclasses.is_dataclass(thing) or hasattr(thing, "_fields")
    text = section(thing, "Args") or (section(thing, "Attributes") if is_record else "")
    _, *parts = re.split(r"^ {4}\**(\w+): ", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_names_of_each_kind_are_found():
    kinds = {"smote", "roc_auc", "plot_roc", "Calibrate", "CostMatrix.binary", "RowsMetric.update"}
    assert PUBLIC.keys() >= kinds | FOREIGN_KEYWORDS.keys() - {"Trainer"}


@every_name
def test_describes_its_arguments_and_no_others(name):
    assert described(PUBLIC[name]).keys() == parameters(PUBLIC[name]).keys()


@every_name
def test_hides_no_keywords(name):
    kinds = [parameter.kind for parameter in parameters(PUBLIC[name]).values()]
    assert (inspect.Parameter.VAR_KEYWORD in kinds) == (name in FOREIGN_KEYWORDS)


@every_name
def test_sends_the_reader_nowhere_else(name):
    assert not DEFERRAL.search(" ".join((PUBLIC[name].__doc__ or "").split()))


@every_name
def test_states_the_shapes_of_tensors(name):
    texts = described(PUBLIC[name])
    types = {key: str(value.annotation) for key, value in parameters(PUBLIC[name]).items()}
    tensors = [key for key, kind in types.items() if "Tensor" in kind and "Callable" not in kind]
    assert [key for key in tensors if not SHAPE.search(texts.get(key, ""))] == []


@every_name
def test_has_an_example(name):
    """That of a method's class will do, if it calls the method."""
    if ">>> " in section(PUBLIC[name], "Example"):
        return
    assert name in USERS
    method = PUBLIC[name].__name__
    for cls in USERS[name]:
        # Calling a module runs its forward, and calling a metric its update.
        is_called = issubclass(cls, torch.nn.Module) and method in ("forward", "update")
        assert (">>> " if is_called else f".{method}(") in section(cls, "Example"), cls


def test_the_loader_takes_what_torchs_does():
    def listed(loader):
        return [(p.name, p.kind, p.default) for p in parameters(loader).values()]

    assert listed(imbtrain.DataLoader) == listed(torch.utils.data.DataLoader)


def test_filling_keeps_own_words_and_follows_the_signature():
    def source(a, b, c):
        """Summary.

        Args:
            a: From the source, in
                two lines: this is no entry.
            b: From the source.
            c: Not taken.
        """

    @fill_args(source, {"a": "From the glossary.", "d": "From the glossary."})
    def target(d, a, b):
        """Summary.

        Args:
            b: Its own.

        Returns:
            Nothing.
        """

    assert target.__doc__ == (
        "Summary.\n\nArgs:\n    d: From the glossary.\n    a: From the source, in\n"
        "        two lines: this is no entry.\n    b: Its own.\n\nReturns:\n    Nothing.\n"
    )


def test_filling_survives_stripped_docstrings():
    code = "from imbtrain.docstrings import fill_args\n@fill_args(fill_args)\ndef f(sources): 'Doc'"
    subprocess.run([sys.executable, "-OO", "-c", f"{code}\nexit(f.__doc__)"], check=True)
