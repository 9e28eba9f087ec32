"""What nvidia-smi prints for people: its table, `dmon`, `topo -m` and `topo -p2p`.

Each reader picks its own lines out of any text, so one paste may hold several outputs and prose.
Nothing depends on columns lining up, because pasting turns tabs into spaces and adds blank lines.
"""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from abreast.hardware.cards import Card, User

MIB = 2**20

_CARD = re.compile(r"\| ?(\d{1,4}) (.+) (?:On|Off|TCC|WDDM|MCDM|N/A|ERR!) ?\| ?[0-9A-Fa-f]+:[0-9A-Fa-f:.]+")
_MEMORY = re.compile(r"(\d{1,9}) ?MiB ?/ ?(\d{1,9}) ?MiB")
_PROCESS = re.compile(
    r"\| ?(\d{1,4}) (?:(?:N/A|\d+) (?:N/A|\d+) )?(\d{1,10}) ([CGM](?:\+[CGM])*) (.*) (?:(\d{1,9})MiB|N/A) ?\|"
)
_PATH = re.compile(r"X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC")
_PEER_STATUS = re.compile(r"X|OK|CNS|GNS|TNS|NS|DR|U")


def read_table(lines: Sequence[str]) -> Iterator[Card]:
    """Of several tables, as `nvidia-smi -l` prints, the last counts."""
    users: dict[int, list[User]] | None = None
    indices = set()
    for line, below in zip(lines, [*lines[1:], ""], strict=True):
        if card := _CARD.match(line):
            memory, busy = _MEMORY.search(below), re.search(r"\| ?(\d{1,3})% [^|]*\|?$", below)
            indices.add(int(card[1]))
            yield Card(
                int(card[1]),
                name=card[2],
                memory=int(memory[2]) * MIB if memory else None,
                memory_used=int(memory[1]) * MIB if memory else None,
                busy=int(busy[1]) / 100 if busy else None,
            )
        elif re.match(r"\| ?Processes:", line):
            users = defaultdict(list)
        elif users is not None and (row := _PROCESS.match(line)):
            held = int(row[5]) * MIB if row[5] else None
            users[int(row[1])].append(User(int(row[2]), row[4], held, graphics=row[3] == "G"))
    if users is not None:
        yield from (Card(index, users=tuple(users[index])) for index in indices | users.keys())


def read_dmon(lines: Sequence[str]) -> Iterator[Card]:
    header: list[str] = []
    rows: dict[int, list[dict[str, int]]] = defaultdict(list)
    for line in lines:
        words = line.lstrip("#").lower().split()
        if words[:1] in (["gpu"], ["time"], ["date"]) and "gpu" in words and {"sm", "fb", "pwr"} & set(words):
            header = [] if "pid" in words else words  # that is `pmon`, with a row for each process
        elif header and len(words) == len(header):  # Ctrl-C cuts the last row short
            row = {name: int(word) for name, word in zip(header, words, strict=True) if _is_number(word)}
            if "gpu" in row:
                rows[row["gpu"]].append(row)
    for index, samples in rows.items():
        busy, held, hot = ([row[name] for row in samples if name in row] for name in ("sm", "fb", "tviol"))
        yield Card(
            index,
            memory_used=max(held) * MIB if held else None,
            busy=statistics.mean(busy) / 100 if busy else None,
            samples=len(samples),
            throttled=any(hot) if hot else None,
        )


def read_topology(lines: Sequence[str]) -> Iterator[Card]:
    columns: list[int] = []
    for line in lines:
        words = line.split()
        cards = [int(word[3:]) for word in words if word.startswith("GPU") and _is_number(word[3:])]
        if not cards or not words[0].startswith("GPU"):
            continue
        if "X" not in words:
            columns = cards if cards == list(range(len(cards))) else columns
            continue
        cells = dict(zip(columns, words[1:], strict=False))
        if len(cells) < len(columns) or cells.pop(cards[0], None) != "X":
            continue
        if all(map(_PATH.fullmatch, cells.values())):
            # Older drivers call the link between sockets SOC.
            yield Card(cards[0], paths={n: path.replace("SOC", "SYS") for n, path in cells.items()})
        elif all(map(_PEER_STATUS.fullmatch, cells.values())):
            yield Card(cards[0], peers={n: status == "OK" for n, status in cells.items() if status != "U"})


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}", word))
