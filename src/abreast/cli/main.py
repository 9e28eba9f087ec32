"""The `abreast` command: finds the subcommand, and turns each way of failing into an exit status."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from abreast import __version__
from abreast.cli import data, demo, devices, evaluate, predict, resume, slim, train, why
from abreast.cli.flags import Parser
from abreast.data.passwords import without_passwords
from abreast.errors import InputError, RunError, StoppedError, did_you_mean
from abreast.report.text import printable

COMMANDS = {
    "demo": demo,
    "train": train,
    "resume": resume,
    "why": why,
    "devices": devices,
    "data": data,
    "eval": evaluate,
    "predict": predict,
    "slim": slim,
}


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not fit the locale
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        _run(arguments)
        sys.stdout.flush()
    except (InputError, RunError, StoppedError) as error:
        print(
            "abreast:",
            "\n".join(map(printable, _discreet(str(error), arguments).split("\n"))),
            file=sys.stderr,
        )
        return error.status
    except KeyboardInterrupt:
        print("abreast: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`; Python would try to flush once more on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _discreet(message: str, arguments: list[str]) -> str:
    """A message may quote an argument that was misplaced, and that may be a URL."""
    for argument in arguments:
        for quoted in (argument, argument.partition("=")[2], repr(argument)[1:-1]):
            message = message.replace(quoted, without_passwords(quoted))
    return message


def _run(arguments: list[str]) -> None:
    parser = Parser(prog="abreast", description="Train image models on every device you have.")
    parser.add_argument("--version", action="version", version=f"abreast {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        command.add_flags(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    name = arguments[0] if arguments else "--help"
    if name in COMMANDS:
        if name == "slim" and arguments[1:2] not in (
            [],
            ["-h"],
            ["--help"],
        ):  # absl's flags are not argparse's
            values = argparse.Namespace()
        else:
            values = subparsers.choices[name].parse_all(arguments[1:] or ["--help"] * (name == "slim"))
        values.arguments = arguments
        COMMANDS[name].run(values)
    elif name in ("-h", "--help", "--version"):
        parser.parse_args([name])
    else:
        raise InputError(f"There is no command {name!r}.{did_you_mean(name, COMMANDS)} See abreast --help.")
