"""What the commands call. Each function looks, plans, and gives the replicas their orders."""

from abreast.api.adopting import adopt, check_start, score_start
from abreast.api.calibrating import calibrate
from abreast.api.explaining import timeline_of, why_recipe, why_run
from abreast.api.exporting import export
from abreast.api.inspecting import inspect_data
from abreast.api.looking import look_at_devices
from abreast.api.reporting import report
from abreast.api.training import resume, train
from abreast.api.using import evaluate, follow, predict
from abreast.api.watching import report_scripts, why_script, why_watched

__all__ = [
    "adopt",
    "calibrate",
    "check_start",
    "evaluate",
    "export",
    "follow",
    "inspect_data",
    "look_at_devices",
    "predict",
    "report",
    "report_scripts",
    "resume",
    "score_start",
    "timeline_of",
    "train",
    "why_recipe",
    "why_run",
    "why_script",
    "why_watched",
]
