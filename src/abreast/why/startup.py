"""What each part of start-up is, and the finding about the part that took the time."""

from abreast.runs.process_profile import SourceLine
from abreast.runs.startup import StartupPart
from abreast.why.breakdown import Part
from abreast.why.finding import Finding

SLOW_STARTUP_SECONDS = 60.0  # importing torch and planning take a fraction of this on any machine

# Each part as it follows "went into", and its remedy.
_PARTS: dict[StartupPart, tuple[str, str]] = {
    "imports": ("starting Python and importing libraries", "Put the Python environment on a local disk."),
    "downloads": ("downloads", "If the files are kept, only the first run pays for this."),
    "compilation": (
        "compiling",
        "torch caches the compiled code, so later runs compile faster. A short run is faster without "
        "compiling.",
    ),
    "first steps": (
        "setting up the training and its first steps",
        "On a GPU, cuDNN searches for the fastest kernels in the first step at each image size.",
    ),
    "listing": (
        "listing and checking the data",
        "The next start reads the saved index. Many small files are faster to list if they are in one tar.",
    ),
    "first frames": (
        "drawing the renderer's first frames, for validation and for the trials",
        "--frames RUN/frames.tar reuses those of an earlier run. A lower --val-frames draws fewer, and more "
        "--renderers draw faster.",
    ),
    "trials": (
        "timing trials",
        "Their results are cached, so later runs of this model skip most. --no-tune skips them at once.",
    ),
    "kernel checks": (
        "building and checking our CPU kernels",
        "Both are cached, so later runs of this model skip them.",
    ),
    "profiling": (
        "measuring the model for `abreast why` or --log-placement",
        "The measurements for `abreast why` take a few percent of a run, and --log-placement is optional.",
    ),
    "connecting": (
        "connecting the replicas",
        "Start all machines at the same time. For GPUs, NCCL_DEBUG=INFO shows what takes the time.",
    ),
    "model": (
        "building the model and loading its weights",
        "It is built several times. Keep slow work out of its constructor, and its weights on a local disk.",
    ),
    "weights": (
        "downloading and loading the pretrained weights",
        "They are downloaded only the first time, if Hugging Face's cache (HF_HOME) is kept.",
    ),
    "restarts": (
        "attempts that ended in a failure",
        "The notes in the run's output and in its report give the causes.",
    ),
    "first batches": (
        "waiting for the DataLoader's first batches",
        "Each worker gets its own copy of the dataset, so keep that small, and open files on first use.",
    ),
    "script": ("the script's own code", "If its result is the same in every run, save it to a file."),
    "other": ("work that is not timed separately", "`py-spy record` shows what a Python process is doing."),
}


def slow_startup_finding(opening: str, parts: list[Part], site: SourceLine | None = None) -> Finding:
    """`opening` is the first sentence. `site` is the line of a script that its largest part was spent at."""
    texts = {str(name): pair for name, pair in _PARTS.items()}
    if not parts:
        return Finding("startup", opening, "An earlier release made this run. A new one records the parts.")
    work, remedy = texts.get(parts[0].name, _PARTS["other"])
    where = f", most often at {site}" if site else ""
    return Finding(
        "startup", f"{opening} {parts[0].share:.0%} of it went into {work}{where}.", remedy, site=site
    )
