"""A run at a small scale, for a few seconds: fewer steps over as many fewer images.

So it has as many epochs as the real one, and reading, decoding and scoring weigh as much in it.
"""

import dataclasses
import itertools
import math
import tempfile
import time
from pathlib import Path

import numpy as np

from abreast.api.planning import Planned
from abreast.data.cache import DEFAULT_BYTES, share_cache
from abreast.data.dataset import Dataset
from abreast.data.draws import Purpose, hashes
from abreast.data.resolution import cache_demand
from abreast.diagnosis.observed import Observed
from abreast.engine import orders
from abreast.engine.team import Team
from abreast.events import Event, Listener, Progress, Working
from abreast.hardware.cache_folder import cache_folder
from abreast.hardware.shared_memory import SharedArray
from abreast.ledger import Span
from abreast.plan import Pins, Plan
from abreast.planner.draft import Draft
from abreast.recipe import RECIPE_SETTINGS, Choices, Recipe

SECONDS = 8.0
FEWEST_STEPS = 6
# Any weights take the same time, and those that the run began from may be gone.
_FROM_NO_FILE: Choices = {name: getattr(Recipe, name) for name in RECIPE_SETTINGS if name.startswith("init")}


class Miniatures:
    def __init__(self, team: Team, draft: Draft, folder: Path | None, tell: Listener) -> None:
        """They save under `folder`, so as to meet the same disk as the run."""
        self._team, self._draft, self._folder, self._tell = team, draft, folder, tell
        self._count = itertools.count()
        self.spans: dict[int, list[Span]] = {}  # of the last

    def steps_for(self, step_seconds: float) -> int:
        return min(self._draft.recipe.steps, max(FEWEST_STEPS, round(SECONDS / step_seconds)))

    def run(self, what: str, plan: Plan, pins: Pins, steps: int, *, cold: bool) -> Observed:
        """With `cold` it finds no image decoded. Each takes other images, which the system has not cached."""
        whole = self._draft
        scale = steps / whole.recipe.steps
        recipe = dataclasses.replace(
            whole.recipe, steps=steps, warmup_steps=steps // 2, patience=0, **_FROM_NO_FILE
        )
        dataset = _part_of(whole.dataset, scale, next(self._count))
        data = dataclasses.replace(
            whole.data, train_images=len(dataset.train.array), val_images=len(dataset.val.array)
        )
        # Scoring beside the training holds nothing up, and here has no process to do it.
        every = steps if plan.scorer else pins.eval_every and math.ceil(pins.eval_every * scale)
        habits, plan = dataclasses.replace(pins, eval_every=every), dataclasses.replace(plan, scorer="")
        # A cache that is too small for the whole must be as much too small for the part.
        budget = DEFAULT_BYTES if pins.cache_size is None else pins.cache_size
        cramped = budget < cache_demand(whole.recipe, whole.data).size

        def listen(event: Event) -> None:
            if isinstance(event, Progress):
                self._tell(Working(what, event.done, event.total))

        with (
            tempfile.TemporaryDirectory(prefix=".trial-", dir=self._folder) as run,
            tempfile.TemporaryDirectory(dir=cache_folder("trials")) as empty,
        ):
            demand = cache_demand(recipe, data)
            size, folder = round(budget * scale) if cramped else pins.cache_size, Path(empty)
            cache = share_cache(len(dataset.index), demand, size, listen, folder if cold or cramped else None)
            work = orders.Work(plan, recipe, dataset, cache if plan.cache else None)
            self._team.prepare(work, listen)
            results = self._team.train(work, orders.Train(Path(run), habits, time.time()), listen, trial=True)
        self.spans = {result.rank: result.spans for result in results}
        return Observed(
            whole.recipe, Planned(plan).record(pins, whole), results[0].accounted, data.train_images
        )


def _part_of(dataset: Dataset, scale: float, number: int) -> Dataset:
    def part(side: SharedArray) -> SharedArray:
        rows = side.array[np.argsort(hashes(Purpose.ORDER, side.array))]
        size = math.ceil(len(rows) * scale)
        return SharedArray.of(np.sort(np.roll(rows, -number * size)[:size]))

    return dataclasses.replace(
        dataset, train=part(dataset.train), val=part(dataset.val), test=part(dataset.test)
    )
