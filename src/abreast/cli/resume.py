"""Go on with a run, on whatever devices there are now."""

import argparse
from pathlib import Path

from abreast import api
from abreast.cli import machines
from abreast.cli.flags import Parser, given, pins
from abreast.recipe import SELECTION_SETTINGS


def add_flags(parser: Parser) -> None:
    parser.usage = "abreast resume RUN [flags]"
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder that `abreast train` wrote")
    moved = {name: SELECTION_SETTINGS[name] for name in ("data", "val", "image_root")}
    parser.add_settings("data: where it is now, if it has moved", moved)
    machines.add_flags(parser)


def run(values: argparse.Namespace) -> None:
    moved, pinned, accept = given(values, SELECTION_SETTINGS), pins(values), values.accept_changed_data
    machines.run(
        values,
        lambda tell, member: api.resume(
            values.run, moved, pinned, tell, member=member, accept_changed_data=accept
        ),
    )
