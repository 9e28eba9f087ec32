"""GPUs as the driver sees them, whoever uses them. None is a fact that was not reported."""

import dataclasses
from collections.abc import Iterable, Sequence


@dataclasses.dataclass(frozen=True)
class User:
    """One process on one card."""

    pid: int
    name: str = ""
    memory: int | None = None
    busy: float | None = None  # the share of the time that its kernels ran
    graphics: bool = False  # it only draws, as a desktop does

    def __str__(self) -> str:
        return f"process {self.pid}" + f" ({self.name})" * bool(self.name)


@dataclasses.dataclass(frozen=True)
class Card:
    index: int  # as nvidia-smi counts, which need not be as CUDA does
    name: str | None = None
    uuid: str | None = None
    memory: int | None = None
    memory_used: int | None = None
    busy: float | None = None  # the share of the time that some kernel ran
    samples: int = 1  # that `busy` is the mean of
    lanes: int | None = None  # of PCIe
    most_lanes: int | None = None  # that the card and its slot allow
    generation: int | None = None  # the highest: an idle card drops to the first, to save power
    throttled: bool | None = None  # by heat or by its power supply
    users: tuple[User, ...] | None = None
    paths: dict[int, str] | None = None  # to each other card, in the words of `nvidia-smi topo -m`
    peers: dict[int, bool] | None = None  # whether it can copy straight to each other card


def merged(reports: Iterable[Card]) -> tuple[Card, ...]:
    """One card for each index, with all that any report says of it."""
    cards: dict[int, Card] = {}
    for report in reports:
        known = cards.get(report.index, report)
        facts = {name: value for name, value in vars(report).items() if value is not None}
        # A table shows a single instant, so a longer watch outweighs it.
        if known.busy is not None and (report.busy is None or report.samples < known.samples):
            facts |= {"busy": known.busy, "samples": known.samples}
        cards[report.index] = dataclasses.replace(known, **facts)
    return tuple(cards[index] for index in sorted(cards))


def full_lanes(card: Card, cards: Sequence[Card]) -> int:
    """A narrow slot lowers `most_lanes` too, so cards of the same kind are asked as well."""
    return max(max(c.lanes or 0, c.most_lanes or 0) for c in (card, *cards) if c.name == card.name)


def gigabytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:,.0f} MB"
