"""Scoring checkpoints in a process of its own, while the training goes on."""

import contextlib
import queue
import threading
from pathlib import Path

import psutil

from abreast.engine import orders
from abreast.engine.team import Team
from abreast.errors import InputError, RunError
from abreast.events import Event, Listener, Note, Saved
from abreast.plan import Pins
from abreast.planner.choose import choose_plan
from abreast.planner.devices import select_devices
from abreast.planner.draft import Draft
from abreast.runs.checkpoints import checkpoints

LOWEST_PRIORITY = 19  # on a CPU it gets only what the training leaves


class BesideScorer:
    """A listener. Its process starts with the first checkpoint to score, and dies with the launcher."""

    def __init__(self, work: orders.Work, draft: Draft, run: Path, tell: Listener) -> None:
        self._work, self._draft, self._run, self._tell = work, draft, run, tell
        self._steps: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._score_all, daemon=True)
        self._thread.start()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Saved) and event.to_score:
            self._steps.put(event.step)

    def finish(self) -> None:
        self._steps.put(0)
        self._thread.join()

    def _score_all(self) -> None:
        draft, work = self._draft, self._work
        pins = Pins(devices=work.plan.scorer, replicas=1, precision="fp32")
        pins = pins.over({name: False for name in ("kernels", "winograd") if not getattr(work.plan, name)})
        plan = choose_plan(pins, draft.machine, select_devices(pins.devices, draft.machine), draft.model, 1)
        try:
            with Team(0) as team:
                while step := self._steps.get():
                    for weights in (found.path for found in checkpoints(self._run) if found.step == step):
                        if not team.pids:
                            team.resize(1)
                            with contextlib.suppress(psutil.Error):
                                psutil.Process(team.pids[0]).nice(0 if plan.on_gpus else LOWEST_PRIORITY)
                            team.prepare(
                                orders.Work(plan, work.recipe, work.dataset, work.cache, weights), self._tell
                            )
                        if scored := team.ask_leader(orders.Score(step, weights, self._run), self._tell):
                            self._tell(scored)
        except (InputError, RunError) as error:
            self._tell(Note(f"Scoring beside the training has stopped, and the training goes on. {error}"))
