"""Write one self-contained HTML page about a run, or about several side by side."""

import argparse
from pathlib import Path
from typing import Any

from abreast import api
from abreast.cli.flags import SCORING_PINS, Parser, given, pins, print_json
from abreast.diagnosis.script.verdict import ScriptDiagnosis
from abreast.report.display import display
from abreast.report.dossier import Dossier, Missing
from abreast.report.text import printable
from abreast.runs.watched import holds_watched
from abreast.settings import Setting, whole

DEFAULT_NAME = "report.html"

_MISTAKES = {"images": Setting(whole(0), "N", "most validation images to look at; 0 starts no model")}


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="a folder that `abreast train` or `abreast why --` wrote",
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"else {DEFAULT_NAME} in the first RUN")
    parser.add_json()
    parser.add_settings("mistakes", _MISTAKES)
    parser.add_settings("plan: where and how", SCORING_PINS)


def run(values: argparse.Namespace) -> None:
    out = values.out or values.runs[0] / DEFAULT_NAME
    if any(map(holds_watched, values.runs)):
        paths = list(dict.fromkeys(values.runs))
        runs = list(map(_script_document, paths, api.report_scripts(paths, out)))
    else:
        with display() as tell:
            dossiers = api.report(values.runs, out, pins(values), tell, **given(values, _MISTAKES))
        runs = list(map(_document, dossiers))
    if values.json:
        print_json({"report": str(out), "runs": runs})
    else:
        print(printable(str(out)))


def _script_document(path: Path, diagnosis: ScriptDiagnosis) -> dict[str, Any]:
    return {"run": str(path), "steps": diagnosis.run.steps, "verdict": diagnosis.verdict}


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
