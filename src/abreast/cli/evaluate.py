"""Score a run's model on labelled images."""

import argparse
from pathlib import Path

from abreast import api
from abreast.cli.flags import SCORING_PINS, Parser, given, pins, print_json
from abreast.recipe import SELECTION_SETTINGS
from abreast.report.display import display
from abreast.report.text import metrics_text


def add_flags(parser: Parser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder that `abreast train` wrote")
    parser.add_argument("data", nargs="?", metavar="DATA", help="else the run's own validation images")
    parser.add_json()
    names = ("query", "image_column", "label_column", "split_column", "image_root")
    parser.add_settings("data: which images", {name: SELECTION_SETTINGS[name] for name in names})
    parser.add_settings("plan: where and how", SCORING_PINS)


def run(values: argparse.Namespace) -> None:
    with display() as tell:
        scored = api.evaluate(values.run, given(values, SELECTION_SETTINGS), pins(values), tell)
    if values.json:
        print_json({"images": scored.images, "metrics": scored.metrics})
    else:
        print(f"{metrics_text(scored.metrics)} on {scored.images:,} images")
