"""Where files are kept that can be made again."""

import os
from pathlib import Path

import platformdirs

from abreast.errors import InputError


def cache_folder(purpose: str) -> Path:
    root = Path(os.environ.get("ABREAST_CACHE") or platformdirs.user_cache_dir("abreast")).absolute()
    try:
        # Private, because it holds copies of the user's images.
        (root / purpose).mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache in {root} ({error.strerror}). Set ABREAST_CACHE to another folder."
        ) from None
    return root / purpose
