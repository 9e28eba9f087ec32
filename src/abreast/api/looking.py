"""What devices there are, and who uses them."""

from collections.abc import Sequence
from pathlib import Path

from abreast.diagnosis.cards import DeviceReport, card_findings, processor_findings
from abreast.hardware.load import processor_users
from abreast.hardware.machine import this_machine
from abreast.hardware.nvml import live_cards
from abreast.hardware.smi import saved_cards


def look_at_devices(saved: Sequence[Path] = ()) -> DeviceReport:
    """This machine's; or those of the machine where nvidia-smi wrote the `saved` files."""
    if saved:
        cards = saved_cards(saved)
        return DeviceReport(None, (), cards, card_findings(cards))
    machine, users, cards = this_machine(), processor_users(), live_cards()
    return DeviceReport(machine, users, cards, [*card_findings(cards), *processor_findings(machine, users)])
