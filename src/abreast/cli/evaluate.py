"""Score a run's model on labelled images."""

import argparse
from pathlib import Path

from abreast import api
from abreast.cli.flags import SCORING_PINS, Parser, pins, print_json
from abreast.report.display import display
from abreast.report.text import metrics_text


def add_flags(parser: Parser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder that `abreast train` wrote")
    parser.add_argument("data", nargs="?", metavar="DATA", help="else the run's own validation images")
    parser.add_json()
    parser.add_settings("plan: where and how", SCORING_PINS)


def run(values: argparse.Namespace) -> None:
    with display() as tell:
        scored = api.evaluate(values.run, values.data, pins(values), tell)
    if values.json:
        print_json({"images": scored.images, "metrics": scored.metrics})
    else:
        print(f"{metrics_text(scored.metrics)} on {scored.images:,} images")
