"""The package as it reaches people: its wheel, its cache and its shell completion."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import COMMAND, abreast, answer, events, refusal, train_arguments

ROOT = Path(__file__).parents[1]


def test_the_wheel_trains_outside_the_checkout(tmp_path):
    """Its dependencies are those of the tests, so nothing is fetched."""
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "src/abreast", "src/abreast", ignore=shutil.ignore_patterns("__pycache__"))
    sources = {str(path.relative_to("src")) for path in Path("src").rglob("*") if path.is_file()}
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "."], check=True)
    shutil.rmtree("src")
    (wheel,) = Path().glob("abreast-*.whl")
    assert sources <= set(zipfile.ZipFile(wheel).namelist())
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--target", "site", wheel], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = [sys.executable, "-c", "import abreast; print(abreast.__file__)"]
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(tmp_path))
    demo = ["site/bin/abreast", "demo", "--run", "run", "--no-tune"]
    subprocess.run(demo, env=environment, check=True)
    assert Path("run/model.safetensors").exists()


def test_the_cache_is_shown_and_cleared_but_not_under_a_run(colours, background, tmp_path):
    env = {"ABREAST_CACHE": str(tmp_path / "home")}
    Path("home/downloads").mkdir(parents=True)
    Path("home/downloads/mine.txt").write_text("not abreast's")
    command = background(*train_arguments(colours, "run", "--model smallnet --steps 9999999"), env=env)
    command.until(lambda: events("run", "accounted"))
    sizes = {part["name"]: part["size"] for part in answer("cache", env=env)["parts"]}
    assert sizes["images"] > 50 * 32 * 32 * 3
    assert "downloads" not in sizes
    assert "Another abreast command" in refusal("cache", "--clear", env=env)
    command.process.terminate()
    command.ends_with(143)
    assert answer("cache", "--clear", env=env)["parts"] == []
    assert Path("home/downloads/mine.txt").exists()


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("abreast re", {"resume", "report"}),
        ("abreast train x --mem", {"--memory-limit"}),
        ("abreast eval r", set()),
    ],
)
def test_bash_completes_commands_and_flags_and_leaves_files_to_itself(words, offered):
    script = abreast("completion", "bash").stdout
    script += f"COMP_WORDS=({words}); COMP_CWORD={words.count(' ')}; _abreast; echo ${{COMPREPLY[@]}}"
    assert set(subprocess.check_output(["bash", "-c", script], text=True).split()) == offered


def test_the_list_of_commands_imports_next_to_nothing():
    imported = subprocess.run(
        [COMMAND[0], "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "predict" in imported.stdout
    assert not {"numpy", "rich", "torch"} & {
        line.split("|")[-1].strip() for line in imported.stderr.splitlines()
    }
