"""Write one self-contained HTML page about a run, or about several side by side."""

import argparse
from pathlib import Path
from typing import Any

from abreast import api
from abreast.cli.flags import SCORING_PINS, Parser, given, pins, print_json
from abreast.report.display import display
from abreast.report.dossier import Dossier, Missing
from abreast.report.text import printable
from abreast.settings import Setting, whole

DEFAULT_NAME = "report.html"

_MISTAKES = {"images": Setting(whole(0), "N", "most validation images to look at; 0 starts no model")}


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="a folder that `abreast train` wrote"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"else {DEFAULT_NAME} in the first RUN")
    parser.add_json()
    parser.add_settings("mistakes", _MISTAKES)
    parser.add_settings("plan: where and how", SCORING_PINS)


def run(values: argparse.Namespace) -> None:
    out = values.out or values.runs[0] / DEFAULT_NAME
    with display() as tell:
        dossiers = api.report(values.runs, out, pins(values), tell, **given(values, _MISTAKES))
    if values.json:
        print_json({"report": str(out), "runs": list(map(_document, dossiers))})
    else:
        print(printable(str(out)))


def _document(dossier: Dossier) -> dict[str, Any]:
    diagnosis, review = dossier.diagnosis, dossier.review
    mistakes = [] if isinstance(review, Missing) else review.mistakes
    return {
        "run": str(dossier.run.path),
        "state": dossier.state,
        "steps": dossier.history.step,
        "verdict": None if isinstance(diagnosis, Missing) else diagnosis.verdict,
        "metrics": dossier.metrics,
        "images": 0 if isinstance(review, Missing) else review.images,
        "mistakes": [{"path": mistake.path, "text": "; ".join(mistake.remarks)} for mistake in mistakes],
        "left_out": dossier.left_out,
    }
