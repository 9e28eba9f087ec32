"""Numbers as spreadsheets write them: 1,234.5 in some countries, and 1.234,5 in others."""

import re
from collections.abc import Iterable

from abreast.data.targets import label_text

_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([., '\u00a0\u202f\u2019])\d{3}(?:\2\d{3})*)(?:(?!\2)([.,])(\d*))?")
_DECIMAL = re.compile(r"[-+\u2212]?\d*([.,])\d+(e[-+]?\d+)?", re.IGNORECASE)
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")


class Decimals:
    """A cell such as 1,234 could be read both ways. The file's other cells must show which is meant."""

    def __init__(self, sample: Iterable[str], delimiter: str) -> None:
        cells = [cell.strip() for cell in sample if not re.search("[a-df-z]", cell, re.IGNORECASE)]
        self._marks = set(filter(None, map(_decimal_mark, cells)))
        # Where a point is the only sign in sight, it is the usual decimal one. But 950 beside 1.200 is odd.
        if not self._marks and not any("," in cell for cell in cells):
            self._marks = set() if delimiter != "," and any(map(str.isdecimal, cells)) else {"."}

    def plain(self, cell: str) -> str:
        """With a decimal point and no groups. Raises ValueError if it cannot be told."""
        cell = cell.strip()
        if either := _EITHER.fullmatch(cell):
            if len(self._marks) != 1:
                raise ValueError(
                    f"{cell} may be {cell.replace(either[1], '')} or have three decimals. Save the numbers "
                    "without thousands separators, and with a decimal point"
                )
            return cell.replace(either[1], "." if either[1] in self._marks else "")
        if grouped := _GROUPED.fullmatch(cell):
            return f"{grouped[1].replace(grouped[2], '')}.{grouped[4] or 0}"
        return cell.replace(",", ".") if _DECIMAL.fullmatch(cell) else cell


def holds_text(column: Iterable[str]) -> bool:
    """Mostly. Its commas then say nothing of the numbers in other columns."""
    cells = list(filter(None, map(label_text, column)))
    return 2 * sum(bool(re.fullmatch(r"[-+\u2212\d.,' \u2019eE]+", cell)) for cell in cells) < len(cells)


def _decimal_mark(cell: str) -> str:
    if _EITHER.fullmatch(cell):
        return ""
    if grouped := _GROUPED.fullmatch(cell):
        return grouped[3] or {",": ".", ".": ","}.get(grouped[2], "")
    return decimal[1] if (decimal := _DECIMAL.fullmatch(cell)) else ""
