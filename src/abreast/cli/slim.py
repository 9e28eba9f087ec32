"""Run TF-Slim's command lines: slim train, eval, detect, or import."""

import argparse
import contextlib
import dataclasses
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TextIO

from abreast import api
from abreast.cli import machines
from abreast.cli.flags import SCORING_PINS, Parser, given, pins, print_json
from abreast.errors import InputError, did_you_mean
from abreast.events import Event, Finished, Listener, Note, Started
from abreast.hardware.membership import Membership
from abreast.plan import PIN_SETTINGS, Pins
from abreast.recipe import RECIPE_SETTINGS, override
from abreast.report.display import Display, stderr_console
from abreast.report.text import printable, wrapped
from abreast.runs.folder import holds_run
from abreast.settings import read_all
from abreast.slim import flags as tables
from abreast.slim.absl import Flag, Flags
from abreast.slim.log import SlimLog, score_lines
from abreast.slim.pipeline.whole import translate_pipeline
from abreast.slim.scoring import native_scoring, translate_import, translate_scoring
from abreast.slim.training import translate_training
from abreast.slim.translation import AMENDABLE, Translation
from abreast.slim.workers import is_server


def add_flags(parser: Parser) -> None:
    parser.usage = "\n       ".join(
        f"abreast slim {name:<6} [{script.flags_of}]" for name, script in SCRIPTS.items()
    )
    parser.epilog = "Each has its own --help. With --show, it prints the native command and does nothing."


def parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    """Each script reads its own, as absl would."""
    wants_help = arguments[:1] in ([], ["-h"], ["--help"])
    return parser.parse_all(["--help"]) if wants_help else argparse.Namespace()


def run(values: argparse.Namespace) -> None:
    name, *arguments = values.arguments[1:]
    if name not in SCRIPTS:
        raise InputError(f"There is no `slim {name}`.{did_you_mean(name, SCRIPTS)} See abreast slim --help.")
    script = SCRIPTS[name]
    defaults = " ".join(
        f"--{flag}={'' if own.default in (None, ()) else own.default}" for flag, own in script.table.items()
    )
    parser = Parser(
        prog=f"abreast slim {name}",
        usage="%(prog)s [flags]",
        description=f"It takes {script.flags_of}: {defaults}",
    )
    parser.add_argument("--show", action="store_true", help="print the translation, and do nothing")
    if script.trains:
        parser.add_argument("--run", type=Path, metavar="DIR", help="another word for --train_dir")
        parser.add_settings(
            "these override the translation",
            {k: v for k, v in RECIPE_SETTINGS.items() if k not in ("data", *script.table)},
        )
        machines.add_flags(parser)
    else:
        parser.add_json()
        parser.add_settings("plan: where and how", SCORING_PINS)
    flags = Flags(arguments, script.table, parser.takes_values())
    own = parser.parse_all(flags.rest)
    own.arguments = values.arguments
    if script.trains and own.run:
        flags.given["train_dir"] = str(own.run)
    script.run(flags, own)


def _train(flags: Flags, values: argparse.Namespace) -> None:
    _run_training(translate_training(flags, _plain_display()), [], values)


def _detect(flags: Flags, values: argparse.Namespace) -> None:
    if is_server():
        _say("This is a parameter server, and none is needed: the workers sum their gradients themselves.")
        return
    translation, account = translate_pipeline(flags)
    lines = [line for title, entries in account.items() for line in _titled(title, entries)]
    _run_training(translation, lines, values, Path(flags["pipeline_config_path"]).expanduser())


def _run_training(
    translation: Translation, account: list[str], values: argparse.Namespace, config: Path | None = None
) -> None:
    chosen = read_all(override(translation.choices, given(values, RECIPE_SETTINGS)), RECIPE_SETTINGS)
    translation = dataclasses.replace(
        translation, choices=chosen, pins=translation.pins | given(values, PIN_SETTINGS)
    )
    if values.show:
        notices = [
            line for text in (*translation.notices, *translation.faults) for line in _titled("Note", [text])
        ]
        if not config and not holds_run(translation.run):
            api.check_start(chosen, lambda _: None)
        _show(translation, [*account, *notices], values.json)
        return
    if translation.is_done:
        _say(f"{chosen['init']} has all the steps that are asked for. Raise --max_number_of_steps to go on.")
        return
    if translation.faults:
        raise InputError(". ".join([*translation.faults, "Mend that in the config."]))
    vars(values).update({name: getattr(values, name) or value for name, value in translation.cluster.items()})

    def work(tell: Listener, member: Membership | None) -> Finished:
        _say(*account)
        for notice in translation.notices:
            tell(Note(notice))

        def listen(event: Event) -> None:
            if (
                isinstance(event, Started)
                and config
                and config.is_file()
                and not (translation.run / "pipeline.config").exists()
            ):
                with contextlib.suppress(OSError):  # as train.py does, for whoever finds the folder later
                    shutil.copyfile(config, translation.run / "pipeline.config")
            tell(event)

        pinned, accept = Pins(**read_all(translation.pins, PIN_SETTINGS)), values.accept_changed_data
        return api.train(
            chosen,
            pinned,
            translation.run,
            listen,
            member=member,
            accept_changed_data=accept,
            among_others=True,
            amendable=AMENDABLE,
        )

    machines.run(values, work, _slim_log)


def _eval(flags: Flags, values: argparse.Namespace) -> None:
    translation, most_images, step = translate_scoring(flags, tell := _plain_display())
    for notice in translation.notices:
        tell(Note(notice))
    if values.show:
        _say(*native_scoring(flags, translation), to=sys.stdout)
        return
    try:
        translation.run.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make --eval_dir={translation.run}: {error.strerror}.") from None
    scored = api.score_start(translation.choices, most_images, translation.run, step, pins(values), tell)
    _say(*score_lines(scored.metrics))
    if values.json:
        print_json({"images": scored.images, "metrics": scored.metrics, "step": step})


def _import(flags: Flags, values: argparse.Namespace) -> None:
    translation = translate_import(flags, tell := _plain_display())
    for notice in translation.notices:
        tell(Note(notice))
    if values.show:
        _show(translation, [], values.json)
        return
    api.adopt(translation.choices, translation.run, tell)
    _say(f"The model is in {translation.run}. Next: abreast predict {translation.run} IMAGE")
    if values.json:
        print_json({"run": str(translation.run), "classes": translation.choices["classes"]})


def _show(translation: Translation, remarks: list[str], as_json: bool) -> None:
    """All of it is a shell script, or a recipe, as it stands."""
    if as_json:
        print_json(
            {
                "command": translation.native(),
                "recipe": translation.choices,
                "plan": translation.pins,
                "remarks": remarks,
            }
        )
    else:
        _say(*(f"# {line}" for line in remarks), *translation.native().split("\n"), to=sys.stdout)


def _titled(title: str, entries: list[str]) -> list[str]:
    if len(entries) < 2:
        return wrapped(f"{title}: {entries[0] if entries else 'nothing'}", "", "  ")
    return [f"{title}:", *(line for entry in entries for line in wrapped(entry, "  ", "    "))]


def _say(*lines: str, to: TextIO | None = None) -> None:
    for line in lines:
        print(printable(line), file=to or sys.stderr, flush=True)


def _plain_display() -> Listener:
    return Display(stderr_console(), None)


@contextlib.contextmanager
def _slim_log() -> Iterator[Listener]:
    yield SlimLog(_plain_display(), _say)


@dataclasses.dataclass(frozen=True)
class Script:
    flags_of: str
    table: Mapping[str, Flag]
    run: Callable[[Flags, argparse.Namespace], None]
    trains: bool = False


SCRIPTS = {
    "train": Script("the flags of train_image_classifier.py", tables.TRAIN, _train, trains=True),
    "eval": Script("the flags of eval_image_classifier.py", tables.EVAL, _eval),
    "detect": Script("the flags of the detection API's train.py", tables.DETECT, _detect, trains=True),
    "import": Script("a checkpoint, to make a run of it", tables.IMPORT, _import),
}
