"""Describes the interface of whichever ascmm is imported. `interface.json` is what release 0.1.0 gave."""

import dataclasses
import inspect
import json
from pathlib import Path

import click
from click.testing import CliRunner

import ascmm
from ascmm import cli

HERE = Path(__file__).parent


def parameters(function):
    """By name and in order: how each is passed, and its default. One that JSON cannot hold is just `optional`."""

    def describe(parameter):
        if parameter.default is parameter.empty:
            return parameter.kind.name.lower()
        plain = isinstance(parameter.default, str | int | float | tuple | None)
        return f"{parameter.kind.name.lower()} = {repr(parameter.default) if plain else 'optional'}"

    return {name: describe(parameter) for name, parameter in inspect.signature(function).parameters.items()}


def attributes(value):
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return sorted(name for name in {*dir(value), *fields} if not name.startswith("_"))


def returned_records(db):
    """Records that callers get, and have no need to import."""
    table = ascmm.load(db, backend="sim")
    choice = table.lookup(16, 384, 256)
    outcome = ascmm.tune([(16, 16, 16)], db, backend="sim", dry_run=True)
    records = {"table": table, "winner": choice.winner, "provenance": choice.winner.provenance}
    records |= {"outcome": outcome, "untuned": outcome.to_tune[0], "case": outcome.to_tune[0].case}
    records |= {"stats": ascmm.stats()}
    return {name: attributes(record) for name, record in records.items()} | {"trials": list(ascmm.trials(db))}


def flags(name):
    """Each spelling of an option with what it takes, and the arguments by their place."""
    found, places = {}, iter(range(100))
    for parameter in cli.load_command(name).params:
        if isinstance(parameter, click.Argument):
            found[f"argument {next(places)}"] = "values" if parameter.nargs < 0 else "value"
        else:
            takes = "nothing" if parameter.is_flag else "values" if parameter.multiple else "value"
            found |= dict.fromkeys(parameter.opts, takes)
            found |= {f"{parameter.opts[0]} {choice}": "choice" for choice in getattr(parameter.type, "choices", ())}
    return found


def json_keys(arguments):
    """Of the document that a command prints, as paths such as `results.m`. A config's knobs are its own."""

    def paths(value, prefix):
        if isinstance(value, list):
            for item in value:
                yield from paths(item, prefix)
        elif isinstance(value, dict) and not prefix.endswith("config."):
            for key, item in value.items():
                yield prefix + key
                yield from paths(item, f"{prefix}{key}.")

    result = CliRunner().invoke(cli.group, [*arguments, "--json"], catch_exceptions=False)
    return sorted(set(paths(json.loads(result.stdout), "")))


def op_schema(name):
    import torch

    ascmm.linear, ascmm.quant_linear  # noqa: B018, since loading them defines the ops
    return str(getattr(torch.ops.ascmm, name).default._schema)
