"""The commands' options and the public signatures are those in interface.txt.

After a change that is meant, write that file again:  python -m tests.test_interface
"""

import argparse
import ast
import importlib
import inspect
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from pgcollection import cli
from pgcollection_migrate import cli as migrate_cli

FROZEN = Path(__file__).with_name("interface.txt")
PACKAGES = ("", ".diagnose", ".sync", ".testing")


class Parsing(Exception):
    """Carries the parser that a command has built."""


def parser_of(main):
    def stop(parser, *args, **kwargs):
        raise Parsing(parser)

    stopping = mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop)
    with stopping, pytest.raises(Parsing) as stopped:
        main([])
    return stopped.value.args[0]


def options(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subcommand in action.choices.items():
                yield from options(f"{command} {name}", subcommand)
        elif action.dest != "help":
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"{command} {' '.join(action.option_strings) or action.dest}{choices}"


def signature(name, function):
    """Its own, and not the one that it borrows from the installed Megatron."""
    function = inspect.unwrap(function)
    with mock.patch.dict(vars(function)):
        vars(function).pop("__signature__", None)
        own = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in own.parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def signatures(name, value):
    if not inspect.isclass(value):
        yield signature(name, value)
        return
    yield name
    for member, attribute in vars(value).items():
        if inspect.isfunction(attribute) and is_public(member):
            yield signature(f"{name}.{member}", attribute)
        elif isinstance(attribute, property) and is_public(member):
            yield f"{name}.{member}"


def signatures_as_written(module):
    """For a module that cannot be imported without its extra."""
    for definition in ast.parse(Path(find_spec(module).origin).read_text()).body:
        for method in definition.body if isinstance(definition, ast.ClassDef) else ():
            if isinstance(method, ast.FunctionDef) and is_public(method.name):
                for argument in (*method.args.args, *method.args.kwonlyargs):
                    argument.annotation = None
                yield f"{module}.{definition.name}.{method.name}({ast.unparse(method.args)})"


def is_public(member):
    return member == "__init__" or not member.startswith("_")


def interface():
    for command in cli._COMMANDS:
        main = importlib.import_module(f"pgcollection.cli.{command}").main
        yield from options(f"pgcollection {command}", parser_of(main))
    yield from options("pgcollection-migrate", parser_of(migrate_cli.main))
    for suffix in PACKAGES:
        package = importlib.import_module(f"pgcollection{suffix}")
        for name in package.__all__:
            yield from signatures(f"{package.__name__}.{name}", getattr(package, name))
    yield from signatures_as_written("pgcollection.sync.vllm")


def test_the_interface_is_the_frozen_one():
    assert list(interface()) == FROZEN.read_text().splitlines()


if __name__ == "__main__":
    FROZEN.write_text("".join(f"{line}\n" for line in interface()))
