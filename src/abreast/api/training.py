"""Training a model, from the start or from where it stopped."""

import contextlib
import time
from collections.abc import Collection
from pathlib import Path

from abreast.api import resuming
from abreast.api.drafting import draft
from abreast.api.extending import EXTENDABLE, extension, tell_of_rate
from abreast.api.inheriting import tell_of_inheritance
from abreast.api.machines import agree, own_part
from abreast.api.planning import with_whole_weights, with_winners
from abreast.api.supervising import Brief, Supervisor
from abreast.data.manifest import Manifest
from abreast.data.sources.spool import spool_folder
from abreast.engine.team import Team
from abreast.errors import InputError
from abreast.events import Finished, Listener, Note
from abreast.hardware.machine import this_machine
from abreast.hardware.membership import Membership
from abreast.plan import Pins
from abreast.planner.choose import likely_replicas
from abreast.planner.draft import Draft
from abreast.planner.slicing import check_slices, slice_advice
from abreast.recipe import Choices
from abreast.runs.checkpoints import newest_sound
from abreast.runs.claim import Claim
from abreast.runs.folder import holds_run, open_run
from abreast.runs.logs import EventLog
from abreast.tracking.following import tracking


def train(
    choices: Choices,
    pins: Pins,
    path: Path | None,
    tell: Listener,
    *,
    member: Membership | None = None,
    accept_changed_data: bool = False,
    among_others: bool = False,
    amendable: Collection[str] = (),
) -> Finished:
    """If the folder holds this run already, it goes on, with any changes to the `amendable` settings.

    With `among_others` the folder may hold other files too.
    """
    began, log = time.time(), EventLog(tell)
    claim = (
        Claim(path, among_others=among_others)
        if path
        else resuming.claim_default(choices, shared=bool(member))
    )
    with contextlib.closing(claim), contextlib.ExitStack() as stack:
        with contextlib.suppress(InputError, OSError):
            spool_folder()  # whose lock says that the cache is in use
        if not claim.held and not member:
            raise claim.refusal()
        asked, amended = resuming.asked_digest(choices), list[str]()
        if stored := open_run(claim.path) if holds_run(claim.path) else None:
            resuming.check_code(stored)
            choices, amended = resuming.amended_choices(stored, choices, amendable)
            # Another machine's copy may not be finished, and may need this one's last checkpoint.
            if not (member or amended) and (finished := resuming.result_of(stored)):
                tell(Note(f"{claim.path} is finished already, and is left as it is."))
                with tracking(claim.path, pins.log_to, tell, catches_up=True):
                    tell(finished)
                return finished
            pins = resuming.stored_pins(stored, pins)
        stack.enter_context(tracking(claim.path, pins.log_to if claim.held else None, log))
        if amended:
            log(Note(f"The run goes on with changes: {'; '.join(amended)}."))
        if member:
            pins = own_part(pins, member, this_machine())

        with Team(likely_replicas(pins, this_machine()), pins) as team:
            work, own_pins = draft(team, choices, pins, log, outputs=stored.outputs if stored else None), pins
            pins = with_whole_weights(pins, work.recipe)
            manifest = Manifest.of(work.dataset, is_drawn=bool(work.recipe.frames))
            resuming.check_renderer(work, team.studio, bool(stored) and not accept_changed_data, log)
            if stored:
                resuming.check_data(stored, work, manifest, accept_changed_data, log)
                pins = resuming.with_stored_precision(stored, pins, work, log)
            checkpoint = newest_sound(claim.path, log, set_aside=claim.held)
            if not checkpoint:
                tell_of_inheritance(work, log)
            elif stored and amended:
                tell_of_rate(stored.recipe, work.recipe, checkpoint.step, log)
            agreed = None
            if member:
                own = manifest.digest(), choices.get("slice_size"), checkpoint.step if checkpoint else 0
                agreed = agree(team, member, work, pins, claim, own, log)
                work, pins = agreed.draft, agreed.pins
            else:
                pins = with_winners(pins, work, log)
                _advise(work, pins, log)
            check_slices(work.recipe, work.model)
            is_fixed = "slice_size" in choices
            brief = Brief(
                work, pins, own_pins, manifest, asked, is_fixed, began, checkpoint, agreed, bool(amended)
            )
            finished = Supervisor(team, claim, brief, log).see_through()
        log(finished)
        return finished


def resume(
    path: Path,
    changes: Choices,
    pins: Pins,
    tell: Listener,
    *,
    member: Membership | None = None,
    accept_changed_data: bool = False,
) -> Finished:
    """`changes` may say where the data is now, and give the whole run a new length in steps or epochs."""
    changes = extension(open_run(path), changes)
    return train(
        changes,
        pins,
        path,
        tell,
        member=member,
        accept_changed_data=accept_changed_data,
        amendable=EXTENDABLE,
    )


def _advise(work: Draft, pins: Pins, tell: Listener) -> None:
    recipe, images = work.recipe, work.data.train_images
    for text in slice_advice(recipe, work.model, work.devices, pins.replicas):
        tell(Note(text))
    if (unseen := images - recipe.steps * recipe.batch_size) > 0 and not recipe.frames:
        tell(
            Note(
                f"The run is shorter than one epoch: {unseen:,} of {images:,} training images are never used."
            )
        )
