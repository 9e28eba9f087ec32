"""Flags, made from the same settings that check a recipe file."""

import argparse
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from abreast.errors import InputError, did_you_mean
from abreast.plan import PLAN_SETTINGS, Pins
from abreast.settings import Setting, flag, read_all, switch

# Scoring is always in full precision and exchanges no gradients.
SCORING_PINS = {name: PLAN_SETTINGS[name] for name in ("devices", "replicas", "threads", "loader_threads")}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation would stop working as soon as a later flag began the same way.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def parse_all(self, arguments: list[str]) -> argparse.Namespace:
        values, unknown = self.parse_known_intermixed_args(arguments)
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            close = did_you_mean(flags[0], self._option_string_actions)
            raise InputError(f"There is no flag {flags[0]}.{close} See {self.prog} --help.")
        if unknown:
            self.error(f"did not expect {unknown[0]!r}")
        return values

    def add_settings(self, title: str, settings: Mapping[str, Setting]) -> None:
        group = self.add_argument_group(title)
        for name, setting in settings.items():
            if setting.read is switch:
                group.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=setting.help)
            else:
                group.add_argument(flag(name), metavar=setting.metavar, help=setting.help)

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="write the result to stdout as JSON")


def given(values: argparse.Namespace, settings: Mapping[str, Setting]) -> dict[str, Any]:
    """The checked values of those settings that the command line names."""
    return read_all(
        {name: v for name, v in vars(values).items() if name in settings and v is not None}, settings
    )


def pins(values: argparse.Namespace) -> Pins:
    return Pins(**given(values, PLAN_SETTINGS))


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))
