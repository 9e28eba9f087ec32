"""Train a model on every device."""

import argparse
import dataclasses
from pathlib import Path

from abreast import api
from abreast.cli.flags import Parser, choices, pins, print_json
from abreast.plan import PLAN_SETTINGS
from abreast.report.display import display


def add_flags(parser: Parser) -> None:
    parser.usage = "abreast train DATA [flags]"
    parser.add_argument("--run", type=Path, metavar="DIR", help="where to write the run; else under runs/")
    parser.add_json()
    parser.add_recipe()
    parser.add_settings("plan: where and how", PLAN_SETTINGS)


def run(values: argparse.Namespace) -> None:
    with display() as tell:
        finished = api.train(choices(values), pins(values), values.run, tell)
    if values.json:
        print_json(dataclasses.asdict(finished))
