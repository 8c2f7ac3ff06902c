"""The command line: a thin shell that reads settings, and prints and writes results."""

from imbtrain.cli.commands import main, run

__all__ = ["main", "run"]
