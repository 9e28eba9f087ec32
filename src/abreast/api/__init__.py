"""What the commands call. Each function looks, plans, and gives the replicas their orders."""

from abreast.api.inspecting import inspect_data
from abreast.api.looking import look_at_devices
from abreast.api.training import train
from abreast.api.using import evaluate, predict

__all__ = ["evaluate", "inspect_data", "look_at_devices", "predict", "train"]
