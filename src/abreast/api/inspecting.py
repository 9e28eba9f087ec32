"""Looking a data set over without training on it."""

import hashlib
from pathlib import Path

from abreast.api.drafting import draft
from abreast.data.audit import Audit, audit
from abreast.data.damage import holding_problems
from abreast.engine import orders
from abreast.engine.team import Team
from abreast.errors import InputError
from abreast.events import Listener
from abreast.hardware.cache_folder import cache_folder
from abreast.plan import Pins
from abreast.recipe import Choices
from abreast.runs.files import replacing


def inspect_data(choices: Choices, sheet: Path | None, tell: Listener) -> tuple[Audit, Path]:
    """What `train` would find with these choices, and where the contact sheet is."""
    if sheet and (sheet.exists() or not sheet.parent.is_dir()):
        raise InputError(f"--sheet must name a new file in a folder that exists, which {sheet} is not.")
    listen, problems = holding_problems(tell)
    with Team(1) as team:
        work = draft(team, choices, Pins(devices="cpu"), listen, strict=False)
        found = audit(work.dataset, problems, work.machine.usable_cores, tell)
        picture = team.ask_leader(orders.DrawSheet(work.recipe, work.dataset), tell)
    sheet = (
        sheet
        or cache_folder("sheets") / f"{hashlib.sha256(ascii(work.recipe.data).encode()).hexdigest()[:8]}.png"
    )
    try:
        with replacing(sheet) as partial:
            partial.write_bytes(picture)
    except OSError as error:
        raise InputError(
            f"Cannot write {sheet} ({error.strerror}). Name another file with --sheet."
        ) from None
    return found, sheet
