"""The commands. Each is a module with `add_flags` and `run`, which is imported only when it is called for."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from abreast.cli.flags import Parser

COMMANDS = {
    "demo": ("demo", "train on drawn scenes: no download, about a minute"),
    "train": ("train", "train a model on every device"),
    "resume": ("resume", "go on with a run, on whatever devices there are now"),
    "why": ("why", "say why a run was not faster, and what would help"),
    "report": ("report", "write a page about a run, or about several side by side"),
    "devices": ("devices", "show the devices, and who uses them"),
    "data": ("data", "show what would be trained on, and what is wrong with it"),
    "eval": ("evaluate", "score a run's model on labelled images"),
    "calibrate": ("calibrate", "calibrate a model's scores, and set a threshold for a recall or precision"),
    "predict": ("predict", "say what a run's model sees in some images"),
    "export": ("export", "write a run's model as ONNX, or for torch.export or timm"),
    "slim": ("slim", "run TF-Slim's command lines"),
    "cache": ("cache", "show what is cached, or clear it"),
    "completion": ("completion", "print a script that completes commands and flags in a shell"),
}


def command_module(name: str) -> ModuleType:
    return importlib.import_module(f"abreast.cli.{COMMANDS[name][0]}")


def parser_of(name: str) -> "Parser":
    from abreast.cli.flags import Parser  # with every setting, which the list of commands can do without

    command = command_module(name)
    parser = Parser(prog=f"abreast {name}", description=command.__doc__)
    command.add_flags(parser)
    return parser
