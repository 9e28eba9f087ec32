"""Say why a run was not faster, and what would help."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from abreast import api
from abreast.cli.flags import Parser, choices, given, pins, print_json
from abreast.diagnosis.verdict import Diagnosis
from abreast.errors import InputError
from abreast.plan import PIN_SETTINGS
from abreast.recipe import RECIPE_SETTINGS
from abreast.report.display import display
from abreast.report.text import printable
from abreast.report.trace import write_trace
from abreast.report.why_text import verdict_text, why_lines
from abreast.runs.folder import holds_run
from abreast.settings import flag

DEFAULT_TRACE = "trace.json"


def add_flags(parser: Parser) -> None:
    parser.usage = "abreast why RUN [--try] [--trace [FILE]]\n       abreast why DATA [the flags of train]"
    parser.add_argument(
        "--try", dest="tries", action="store_true", help="measure the remedies, and keep the best"
    )
    parser.add_argument(
        "--trace", nargs="?", const=DEFAULT_TRACE, metavar="FILE", help="write a timeline for ui.perfetto.dev"
    )
    parser.add_json()
    parser.add_recipe()
    parser.add_pins()


def run(values: argparse.Namespace) -> None:
    if not (values.data or values.recipe):
        raise InputError("Name a run, as in: abreast why RUN. Or name data, with the flags of train.")
    trace = Path(values.trace) if values.trace else None
    if trace and trace.exists() and not _is_trace(trace):
        raise InputError(
            f"{trace} exists and is no timeline, so it is left as it is. Name another with --trace."
        )
    with display() as tell:
        if values.data and holds_run(path := Path(values.data)):
            if flags := [name for name in given(values, RECIPE_SETTINGS | PIN_SETTINGS) if name != "data"]:
                raise InputError(
                    f"{path} is a run, so {flag(flags[0])} cannot apply. Give its DATA to try other flags."
                )
            spans = api.timeline_of(path) if trace else {}
            diagnosis = api.why_run(path, tell, try_remedies=values.tries)
        else:
            diagnosis, spans = api.why_recipe(choices(values), pins(values), tell, try_remedies=values.tries)
    if trace:
        write_trace(trace, spans)
    if values.json:
        print_json(_document(diagnosis) | ({"trace": str(trace)} if trace else {}))
    else:
        print(*map(printable, why_lines(diagnosis)), sep="\n")
        if trace:
            print(f"\nOpen {printable(str(trace))} at https://ui.perfetto.dev")


def _is_trace(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(15) == b'{"traceEvents":'
    except OSError:
        return False


def _document(diagnosis: Diagnosis) -> dict[str, Any]:
    run = diagnosis.run
    return {
        "verdict": diagnosis.verdict,
        "text": verdict_text(diagnosis),
        "findings": [dataclasses.asdict(finding) for finding in diagnosis.findings],
        "ledger": run.mean.ledger,
        "ledgers": [books.ledger for books in run.books],
        "batch_size": run.recipe.batch_size,
        "replicas": run.plan.replicas,
        "images_per_second": run.accounted.images_per_second,
        "one_device": {
            "images_per_second": diagnosis.one_device,
            "measured": diagnosis.one_device_is_measured,
        },
        "speedup": diagnosis.speedup,
        "efficiency": diagnosis.speedup / run.plan.replicas,
        "predictions": [dataclasses.asdict(prediction) for prediction in diagnosis.predictions],
    }
