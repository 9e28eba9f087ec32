"""The ways to start these scripts, and what must be said of each fault."""

import sys
from pathlib import Path

HERE = Path(__file__).absolute().parent
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--standalone"]

# What comes before the script, the script, and its environment.
WAYS = {
    "plain": ([], "plain.py", {}),
    "forked": ([], "plain.py", {"FORK": "2"}),
    "torchrun": (TORCHRUN, "plain.py", {}),
    "bare": ([], "bare.py", {}),
    "lightning": ([], "lit.py", {}),
    "lightning-2": ([], "lit.py", {"PROCESSES": "2"}),
    "accelerate": ([], "accel.py", {}),
    "accelerate-2": (TORCHRUN, "accel.py", {}),
}

# The finding's phase, the comment on its line, and words of its remedy.
FAULTS = {
    "slow-loader": ("input", "loader", "num_workers="),
    "restarts": ("input", "loader", "pass persistent_workers=True"),
    "no-sampler": ("input", "loader", "sampler=DistributedSampler"),
    "no-set-epoch": ("input", "loop", "set_epoch(epoch)"),
    "no-no-sync": ("exchange", "backward", "no_sync()"),
    "barrier": ("exchange", "barrier", "Remove it"),
    "slow-rank": ("peers", None, "as much work"),
    "threads": ("compute", "threads", "torch.set_num_threads("),
    "moving-norm": ("compute", "forward", "backbone`."),
    "saving": ("checkpoint", "save", "by the clock"),
    "scoring": ("eval", "score", "as often"),
    "slow-validation": ("eval", "validation", "num_workers="),
    "logging": ("other", "log", "once in many steps"),
    "rendering": ("other", "render", "move it into a Dataset"),
}


def command(way, faults=""):
    before, script, _ = WAYS[way]
    return [sys.executable, *before, str(HERE / script), *faults.split()]


def environment(way):
    """With no GPU, which would rightly be reported as idle."""
    return WAYS[way][2] | {"CUDA_VISIBLE_DEVICES": ""}


def site(way, comment):
    if (way, comment) == ("lightning-2", "forward"):  # Lightning itself calls the model, as a whole in DDP
        comment = "fit"
    path = HERE / WAYS[way][1]
    lines = enumerate(path.read_text().splitlines(), 1)
    return {"file": str(path), "line": next(n for n, line in lines if line.endswith(f"# {comment}"))}


def is_right(way, faults, findings):
    """Whether they are the findings of those faults, and no others."""

    def is_found(phase, comment, words):
        expected = phase, site(way, comment) if comment else None
        return any((each["phase"], each["site"]) == expected and words in each["remedy"] for each in findings)

    return len(findings) == len(faults.split()) and all(is_found(*FAULTS[name]) for name in faults.split())
