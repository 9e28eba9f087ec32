"""Train a model on every device."""

import argparse
import dataclasses
from pathlib import Path

from abreast import api
from abreast.cli.flags import Parser, given, pins, print_json
from abreast.errors import InputError
from abreast.plan import PLAN_SETTINGS
from abreast.recipe import RECIPE_SETTINGS, override
from abreast.report.display import display
from abreast.runs.recipe_file import read_choices


def add_flags(parser: Parser) -> None:
    parser.usage = "abreast train DATA [flags]"
    parser.add_argument("data", nargs="?", metavar="DATA", help="a folder with a subfolder for each class")
    parser.add_argument("--run", type=Path, metavar="DIR", help="where to write the run; else under runs/")
    parser.add_argument("--recipe", type=Path, metavar="FILE", help="settings in TOML, which flags override")
    parser.add_json()
    parser.add_settings("recipe: what is computed", {k: v for k, v in RECIPE_SETTINGS.items() if k != "data"})
    parser.add_settings("plan: where and how", PLAN_SETTINGS)


def run(values: argparse.Namespace) -> None:
    choices = override(read_choices(values.recipe) if values.recipe else {}, given(values, RECIPE_SETTINGS))
    if not choices.get("data"):
        raise InputError("Name the images to train on: abreast train DATA. Or try: abreast demo")
    with display() as tell:
        finished = api.train(choices, pins(values), values.run, tell)
    if values.json:
        print_json(dataclasses.asdict(finished))
