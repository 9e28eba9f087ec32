"""Train image models on every device you have, and see where every second went."""

__version__ = "0.1.0"
