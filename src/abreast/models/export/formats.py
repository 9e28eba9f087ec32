"""The export formats, and the result of an export. This module needs no torch, for the launcher's sake."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abreast.config.errors import InputError

# Each format's default name in a run folder. One without a suffix is a folder.
FORMATS = {"onnx": "model.onnx", "torch": "model.pt2", "timm": "timm"}

INT8_FILE = "model.int8.onnx"

DESCRIPTION_KEY = "abreast"  # in ONNX's metadata, torch's extra files and timm's config

Description = dict[str, Any]  # a JSON document with all that a program needs to use the model


@dataclass(frozen=True)
class Int8Check:
    """How a quantized file compared with the original on validation images."""

    images: int
    error: float  # the mean over the images of the largest, as a share of the outputs' scale
    changed: float | None  # the share of the labels, if the model predicts any
    speedup: float  # over the original, for one image at a time on this machine's CPU


@dataclass(frozen=True)
class ExportCheck:
    """How the exported file, loaded again, compared with the model. The fields are keys of `--json`."""

    runtime: str
    images: int  # how many of the run's images were used; 0 if the check was on noise
    batch_sizes: tuple[int, ...]
    error: float  # the largest, as a share of the outputs' scale
    int8: Int8Check | None = None  # the fields above are then about the file before it was quantized


@dataclass(frozen=True)
class ExportResult:
    description: Description
    check: ExportCheck


def default_name(form: str, int8: bool) -> str:
    return INT8_FILE if int8 else FORMATS[form]


def choose_format(requested: str | None, out: Path | None) -> str:
    """The format that was requested, or else the one that the output path suggests."""
    if requested and requested not in FORMATS:
        raise InputError(f"The format must be one of {', '.join(FORMATS)}, not {requested!r}.")
    return requested or ("torch" if out and out.suffix == ".pt2" else "onnx")
