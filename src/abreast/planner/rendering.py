"""How many renderers a run needs."""

import dataclasses
import math

from abreast.plan import Pins, Plan
from abreast.planner.draft import Draft

MOST_RENDERERS = 32
HEADROOM = 2.0  # one that waits for room costs nothing, and one that shares a core draws at half its pace
OPERATIONS_A_SECOND = {"core": 5e10, "GPU": 3e13}  # where no trial has measured the training


def with_renderers(plan: Plan, pins: Pins, draft: Draft, images_per_second: float | None = None) -> Plan:
    if not (opening := draft.data.opening):
        return plan
    if pins.renderers or not (opening.is_replayable or opening.takes_rng):
        # A stream that takes no seed may be reading a file or a camera, which a copy would only repeat.
        return dataclasses.replace(plan, renderers=pins.renderers or 1)
    devices = plan.replicas * (1 if plan.on_gpus else plan.threads)
    speed = images_per_second or devices * OPERATIONS_A_SECOND[draft.devices.noun] / max(
        1, draft.model.operations
    )
    wanted = HEADROOM * opening.seconds * speed / draft.recipe.reuse
    # Past this many they would only queue for the cores.
    useful = draft.machine.usable_cores * max(1, round(opening.seconds / max(opening.cpu, 1e-6)))
    return dataclasses.replace(plan, renderers=max(1, min(math.ceil(wanted), useful, MOST_RENDERERS)))
