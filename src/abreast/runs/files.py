"""Writing a file so that it is whole or absent, whenever the writer dies."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once it is safely on disk."""
    partial = partial_name(path)
    try:
        yield partial
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def remove_partials(folder: Path) -> None:
    """What killed writers have left: ours, and the temporary files of safetensors."""
    for path in (
        *folder.glob(".*.partial"),
        *folder.glob("checkpoints/.*.partial"),
        *folder.glob("checkpoints/.tmp*"),
    ):
        with contextlib.suppress(OSError):
            path.unlink()


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot do this for a folder
            raise
    finally:
        os.close(descriptor)
