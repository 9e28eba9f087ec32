"""Say what a run's model sees in some images."""

import argparse
from pathlib import Path

from abreast import api
from abreast.cli.flags import SCORING_PINS, Parser, pins, print_json
from abreast.report.display import display
from abreast.report.text import printable


def add_flags(parser: Parser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder that `abreast train` wrote")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, or folders of them")
    parser.add_json()
    parser.add_settings("plan: where and how", SCORING_PINS)


def run(values: argparse.Namespace) -> None:
    with display() as tell:
        answers = api.predict(values.run, values.paths, pins(values), tell)
    if values.json:
        print_json(answers)
    else:
        for answer in answers:
            print(printable(answer["path"]), printable(answer["label"]), f"{answer['score']:.3f}", sep="\t")
