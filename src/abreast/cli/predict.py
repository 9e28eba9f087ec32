"""Say what a run's model sees in some images."""

import argparse
import sys
from pathlib import Path
from typing import Any

from abreast import api
from abreast.cli.flags import SCORING_PINS, Parser, given, pins, print_json
from abreast.report.display import display
from abreast.report.pictures import write_pictures
from abreast.report.scores import answer_cells
from abreast.report.text import printable
from abreast.settings import Setting, below_one

USUAL_SCORE = 0.5

_BOXES = {
    "min_score": Setting(below_one, "SCORE", f"least that a box needs; {USUAL_SCORE}, but 0 with --json")
}


def add_flags(parser: Parser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder that `abreast train` wrote")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, or folders of them")
    parser.add_argument(
        "--draw",
        type=Path,
        nargs="?",
        const=Path("drawn"),
        metavar="DIR",
        help="write pictures with the boxes",
    )
    parser.add_settings("boxes", _BOXES)
    parser.add_json()
    parser.add_settings("plan: where and how", SCORING_PINS)


def run(values: argparse.Namespace) -> None:
    least = given(values, _BOXES).get("min_score")
    for_boxes = "--draw" if values.draw else "--min-score" * (least is not None)
    with display() as tell:
        answers = api.predict(values.run, values.paths, pins(values), tell, for_boxes=for_boxes)
    likely = _with_scores_from(USUAL_SCORE if least is None else least, answers)
    if values.json:  # by default all that scoring sees, so that it can be scored elsewhere
        print_json(_with_scores_from(least or 0, answers))
    else:
        for answer in likely:
            for cells in answer_cells(answer):
                print(*map(printable, [answer["path"], *cells]), sep="\t")
    if values.draw:
        write_pictures(likely, values.draw)
        print(f"The pictures are in {printable(str(values.draw))}.", file=sys.stderr)


def _with_scores_from(least: float, answers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        answer | {"boxes": [box for box in answer["boxes"] if box["score"] >= least]}
        if "boxes" in answer
        else answer
        for answer in answers
    ]
