"""What trials have found on this machine, for one model and shape.

It is measurements that are kept, not plans. So a run of another length, or with other pins, needs only
the trials that are new to it.
"""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import time
from typing import Any

from abreast import __version__
from abreast.data.user_code import is_reference, source_of
from abreast.errors import InputError
from abreast.hardware.cache_folder import cache_folder
from abreast.plan import PIN_SETTINGS
from abreast.planner.draft import Draft
from abreast.runs.records import read_record, write_record
from abreast.settings import read_all

LASTS_SECONDS = 30 * 24 * 3600  # drivers change, and the machine may have been busy at the time


@dataclasses.dataclass(frozen=True)
class Outcome:
    seconds: float  # that the trial took
    value: Any = None
    failure: str = ""


@dataclasses.dataclass(frozen=True)
class _Page:
    began: float
    outcomes: dict[str, Outcome]
    winners: dict[str, dict[str, Any]]  # of `why --try`, by data set


class Memory:
    """A cache that cannot be read or written only makes planning slower."""

    def __init__(self, draft: Draft, *, afresh: bool = False) -> None:
        recipe = draft.recipe
        augmenting = recipe.augment, recipe.min_crop, recipe.preprocessing, recipe.rotate, recipe.transform
        self.data = ascii((recipe.data, recipe.query, *augmenting, recipe.random_dataset))
        self._page, self._path = _Page(time.time(), {}, {}), None
        with contextlib.suppress(InputError):
            self._path = cache_folder("plans") / f"{_key(draft)}.json"
            page = read_record(self._path, _Page)
            if not afresh and time.time() - page.began < LASTS_SECONDS:
                self._page = page

    def recall(self, question: str) -> Outcome | None:
        return self._page.outcomes.get(question)

    def remember(self, question: str, outcome: Outcome) -> None:
        self._page.outcomes[question] = outcome
        self._write()

    def winners(self) -> dict[str, Any]:
        try:
            return read_all(self._page.winners.get(self.data, {}), PIN_SETTINGS)
        except InputError:
            return {}

    def keep_winner(self, settings: dict[str, Any]) -> None:
        self._page.winners[self.data] = self._page.winners.get(self.data, {}) | settings
        self._write()

    def _write(self) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                write_record(self._path, self._page)


def _key(draft: Draft) -> str:
    recipe, machine = draft.recipe, draft.machine
    source = source_of(recipe.model) if is_reference(recipe.model) else b""
    facts = (
        (__version__, importlib.metadata.version("torch")),
        (machine.processor, machine.cores, machine.usable_cores, [gpu.name for gpu in machine.gpus]),
        (recipe.model, source, recipe.freeze, draft.model.parameter_bytes, recipe.optimizer, recipe.ema),
        (recipe.image_size, recipe.slice_size, recipe.backbone, recipe.freeze_norm, recipe.fit),
        (recipe.trainable, recipe.frozen_layers_run, recipe.detector_options),
    )
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
