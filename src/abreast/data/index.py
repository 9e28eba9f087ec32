"""All items of a data set as a few flat arrays, held once for all replicas.

Python objects would cost ten times the memory, and each process would need its own copy of them.
"""

import os
import zlib
from array import array
from collections.abc import Iterable

import numpy as np

from abreast.data.decode import MAX_FILE_BYTES, UnreadableError, too_large
from abreast.data.item import WHOLE_FILE, Item
from abreast.hardware.shared_memory import SharedArray


class Texts:
    """Strings packed end to end."""

    def __init__(self, packed: bytearray, edges: "array[int]") -> None:
        self._packed = SharedArray.of(np.frombuffer(packed, np.uint8))
        self._edges = SharedArray.of(np.frombuffer(edges, np.int64))

    def __getitem__(self, number: int) -> str:
        start, stop = self._edges.array[number : number + 2]
        return os.fsdecode(self._packed.array[start:stop].tobytes())


class Index:
    def __init__(self, items: Iterable[Item]) -> None:
        names, name_edges = bytearray(), array("q", [0])
        files, file_edges = bytearray(), array("q", [0])
        places, facts = array("q"), array("I")
        labels: dict[str, int] = {}
        last_file = None
        for item in items:
            names += os.fsencode(item.name)
            name_edges.append(len(names))
            if item.file != last_file:
                last_file = item.file
                files += os.fsencode(item.file)
                file_edges.append(len(files))
            places.extend((len(file_edges) - 2, item.offset, item.size))
            label = labels.setdefault(item.label, len(labels))
            facts.extend((label, item.split, zlib.crc32(os.fsencode(item.key))))
        self.names = Texts(names, name_edges)
        self.label_names = tuple(labels)
        self._files = Texts(files, file_edges)
        self._places = SharedArray.of(np.frombuffer(places, np.int64).reshape(-1, 3))
        self._facts = SharedArray.of(np.frombuffer(facts, np.uint32).reshape(-1, 3))

    def __len__(self) -> int:
        return len(self._places.array)

    @property
    def labels(self) -> np.typing.NDArray[np.uint32]:
        """Positions in `label_names`."""
        return self._facts.array[:, 0]

    @property
    def splits(self) -> np.typing.NDArray[np.uint32]:
        return self._facts.array[:, 1]

    @property
    def keys(self) -> np.typing.NDArray[np.uint32]:
        return self._facts.array[:, 2]

    def read(self, row: int) -> bytes:
        """An image's encoded bytes."""
        number, offset, size = self._places.array[row].tolist()
        try:
            # Without O_NONBLOCK, a named pipe among the images would hang the run.
            flags = getattr(os, "O_NONBLOCK", 0)
            with open(self._files[number], "rb", 0, opener=lambda p, f: os.open(p, f | flags)) as file:
                if size == WHOLE_FILE:
                    size = os.fstat(file.fileno()).st_size
                if size > MAX_FILE_BYTES:
                    raise too_large(size)
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise UnreadableError(error.strerror or str(error)) from None
