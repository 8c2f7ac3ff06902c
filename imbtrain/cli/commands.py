"""The ``imbtrain`` command. It loads torch only once there is work to do."""

import atexit
import gc
import json
import os
import re
import sys
import warnings
from argparse import SUPPRESS, Action
from dataclasses import fields
from itertools import pairwise
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, DefaultHelpFormatter, set_loader

from imbtrain.cli.config import CompareConfig, FitConfig, Revision
from imbtrain.data.options import LISTS
from imbtrain.experiment.method import COMPONENTS
from imbtrain.experiment.yaml_text import ConfigError, load_yaml, read_config

_COMPONENT_HELP = """A part is a name or a class path, and its keys are its constructor's arguments:
--sampler UnderSampler --sampler.ratio 0.1, or in YAML, sampler: {use: UnderSampler, ratio: 0.1}."""

_SWITCHES = ("--overwrite", "--finetune", "--show_mistakes", "--data.skip_broken")
# A name such as x[0] in a list, which YAML takes only in quotes.
_PLACE = re.compile(r"""([\[,] *)([^][,'"]+\[\d+\])""")


class _Help(DefaultHelpFormatter):
    """Shows the defaults that say something, and no Python types."""

    def _get_help_string(self, action: Action) -> str:
        default = action.default
        shown = isinstance(default, int | float | str) and default not in (False, SUPPRESS)
        return f"{action.help} Default: {default}." if shown else str(action.help)


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ConfigError(f"{' '.join(message.split())} (see imbtrain --help)")


def main() -> None:
    """Run the command line. Any failure ends in one message, unless IMBTRAIN_TRACEBACK is set."""
    # Sweeping the millions of objects that imports make would add a second to every command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        run(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit("imbtrain: interrupted. Run the same command again to continue.")
    except Exception as error:
        if os.environ.get("IMBTRAIN_TRACEBACK"):
            raise
        message = str(error)
        if not isinstance(error, ValueError | OSError | ConfigError):
            message = f"{type(error).__name__}: {message} (IMBTRAIN_TRACEBACK=1 shows where)"
        sys.exit(f"imbtrain: error: {message}")


def run(arguments: list[str]) -> None:
    """Carry out one command."""
    parser = _parser()
    parsed = parser.instantiate_classes(parser.parse_args(_spelled_out(arguments)))
    command, settings = parsed.subcommand, vars(parsed[parsed.subcommand])
    settings = {key: value for key, value in settings.items() if key != "config"}
    warnings.formatwarning = lambda message, *_, **__: f"imbtrain: warning: {message}\n"
    if command == "fit":
        from imbtrain.cli.fit import fit

        fit(FitConfig(**settings))
    elif command == "compare":
        from imbtrain.cli.compare import compare

        compare(CompareConfig(**settings))
    else:
        from imbtrain.cli import predict

        changes = Revision(**{part.name: settings.pop(part.name) for part in fields(Revision)})
        getattr(predict, command)(changes=changes, **settings)


def _parser() -> ArgumentParser:
    set_loader("imbtrain", load_yaml, exceptions=(yaml.YAMLError,))
    options: dict[str, Any] = {
        "parser_mode": "imbtrain",
        "allow_abbrev": False,
        "formatter_class": _Help,
    }
    parser = _Parser(
        prog="imbtrain", description="Train and decide when a class is rare.", **options
    )
    commands = parser.add_subcommands()

    def command(name: str, description: str, usage: str, **more: Any) -> ArgumentParser:
        own = _Parser(description=description, usage=f"imbtrain {name} {usage}", **options, **more)
        commands.add_subcommand(name, own, help=description)
        return own

    for name, config, description in (
        ("fit", FitConfig, "Train a model, test it and save it as a run."),
        ("compare", CompareConfig, "Try several methods on the same folds."),
    ):
        usage = "[--config FILE] [--data.path FILE --data.target COLUMN] [options]"
        own = command(name, description, usage, epilog=_COMPONENT_HELP)
        own.add_argument("--config", action="config", help="A YAML file. Later flags override it.")
        own.add_class_arguments(config, as_group=False)
    predict = command("predict", "Score and decide each row of a file.", "run path [options]")
    predict.add_argument("--out", help="A .csv or .parquet file. By default standard output.")
    predict.add_argument("--carry", nargs="+", default=[], help="Columns to copy, such as an id.")
    predict.add_argument("--explain", type=int, default=0, help="Reasons for each flagged row.")
    evaluate = command("evaluate", "Test a run on a labelled file.", "run path [options]")
    evaluate.add_argument("--out", help="The report's folder. By default one inside the run's.")
    evaluate.add_argument(
        "--allow_seen",
        action="store_true",
        help="Go on although the model was trained on some of the rows.",
    )
    evaluate.add_argument(
        "--show_mistakes",
        action="store_true",
        help="Put the worst mistakes' texts or thumbnails in the report.",
    )
    description = "Save a run with new costs, another rule or a new base rate."
    revise = command("revise", description, "run [path] --out FOLDER [options]")
    revise.add_argument("--out", required=True, help="The new run's folder.")
    for own in (predict, evaluate, revise):
        own.add_argument("run", help="The folder that fit wrote.")
        if own is revise:
            own.add_argument("path", nargs="?", help="The rows to estimate the base rate from.")
        else:
            own.add_argument("path", help="The table, or a folder of images.")
        own.add_argument("--overwrite", action="store_true", help="Replace an earlier output.")
        own.add_argument(
            "--trust", action="store_true", help="Let the run import your own classes."
        )
        own.add_class_arguments(Revision, as_group=False)
    for own in (predict, revise):
        own.add_argument(
            "--allow_drift",
            action="store_true",
            help="Go on although a feature has turned empty or unseen in many rows.",
        )
    return parser


def _spelled_out(arguments: list[str]) -> list[str]:
    """Spell out the short forms: a part's bare name, a list of one, and a bare switch.

    The name becomes a mapping, which a flag such as ``--sampler.ratio`` can then add to.
    """
    parts = {f"--{part}" for part in COMPONENTS}
    lists = {"--methods", *(f"--data.{name}" for name in LISTS)}
    flags = parts | lists | {"--config"}
    words = [w for a in arguments for w in (a.split("=", 1) if a.split("=")[0] in flags else [a])]
    spelled = []
    for before, word in pairwise(["", *words, "--"]):
        if (
            before in _SWITCHES
            and word.startswith("--")
            and (before.startswith("--data") or words[0] in ("fit", "compare"))
        ):
            spelled.append("true")
        if before == "--config":  # jsonargparse would read it in the system's encoding
            word = read_config(word)
        if before in lists and not word.startswith("{"):
            word = _PLACE.sub(r'\1"\2"', word if word.startswith("[") else f"[{word}]")
        if before == "--encoder" and word != "null" and not word.startswith("{"):
            word = json.dumps({"use": word})
        is_name = before in parts and word.replace(".", "_").isidentifier() and word != "null"
        spelled.append(f"{{use: {word}}}" if is_name else word)
    return spelled[:-1]
