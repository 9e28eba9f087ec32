"""The run folder: its files, and its format version."""

import dataclasses
import itertools
import json
import re
import shutil
from pathlib import Path

from abreast import __version__
from abreast.errors import InputError
from abreast.plan import Plan
from abreast.recipe import Recipe
from abreast.runs.files import replacing
from abreast.runs.recipe_file import read_choices, recipe_text

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    recipe: Recipe
    classes: tuple[str, ...]  # in the order of the model's outputs

    @property
    def weights(self) -> Path:
        return self.path / "model.safetensors"


def check_free(path: Path) -> None:
    """Refuse a folder that holds anything, so that nothing is ever overwritten."""
    try:
        if (path / "run.json").exists():
            raise _in_use(path)
        if path.exists() and not (path.is_dir() and not any(path.iterdir())):
            raise InputError(f"{path} exists and is not an empty folder. Name another with --run.")
    except OSError as error:
        raise _unwritable(path, error) from None


def new_run_path(*words: str) -> Path:
    """Makes and returns runs/WORD-WORD, with a number added if that is taken."""
    stem = re.sub(r"[^\w.]+", "-", "-".join(words)).strip("-.")[:100]
    numbered = (Path("runs", f"{stem}-{number}") for number in itertools.count(2))
    for path in itertools.chain([Path("runs", stem)], numbered):
        try:
            path.parent.mkdir(exist_ok=True)
            path.mkdir()
            break
        except OSError as error:
            if not path.exists():
                raise _unwritable(path, error) from None
    return path


def create_run(path: Path, recipe: Recipe, plan: Plan, classes: tuple[str, ...]) -> Run:
    check_free(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        # Of two commands that reach this line together, only one can create the file.
        with (path / "run.json").open("x", encoding="utf-8") as file:
            json.dump({"format": FORMAT, "abreast": __version__, "classes": classes}, file, indent=2)
        if recipe.rows:
            with replacing(path / "rows.sqlite") as partial:
                shutil.copyfile(recipe.rows, partial)
            recipe = dataclasses.replace(recipe, rows="rows.sqlite")
        texts = {
            "recipe.toml": recipe_text(recipe),
            "plan.json": json.dumps(dataclasses.asdict(plan), indent=2),
        }
        for name, text in texts.items():
            with replacing(path / name) as partial:
                partial.write_text(text, encoding="utf-8")
    except FileExistsError:
        raise _in_use(path) from None
    except OSError as error:
        raise _unwritable(path, error) from None
    return Run(path, recipe, classes)


def open_run(path: Path) -> Run:
    """A run that has weights to use."""
    if not (path / "run.json").is_file():
        cause = "has no run.json" if path.is_dir() else "is not a folder"
        raise InputError(f"{path} {cause}, so it is no run. Give the folder that `abreast train` wrote.")
    try:
        header = json.loads((path / "run.json").read_bytes())
        if header["format"] > FORMAT:
            raise InputError(
                f"{path} has format {header['format']}, and this abreast reads up to {FORMAT}. "
                "Upgrade abreast."
            )
        classes = tuple(str(name) for name in header["classes"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path / 'run.json'} is damaged ({error!r}). Restore it from a copy.") from None
    try:
        recipe = Recipe(**read_choices(path / "recipe.toml"))
    except TypeError as error:
        raise InputError(f"{path / 'recipe.toml'} is not whole ({error}). Restore it from a copy.") from None
    run = Run(path, recipe, classes)
    if not run.weights.is_file():
        raise InputError(f"{path} has no {run.weights.name}: the run has not saved any weights yet.")
    return run


def _in_use(path: Path) -> InputError:
    return InputError(f"{path} already holds a run, which is left as it is. Name another folder with --run.")


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write the run to {path} ({error.strerror}). Name another folder with --run.")
