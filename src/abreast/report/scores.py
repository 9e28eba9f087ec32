"""Metrics in words."""

from collections import defaultdict

from abreast.events import Metrics

MOST_ROWS = 20
MOST_TARGETS_IN_A_LINE = 6

_TITLES = {"baseline_mae": "of the mean", "baseline_rmse": "of the mean"}


def metrics_text(metrics: Metrics) -> str:
    """In one line."""
    if "relative_mae" not in metrics:
        return ", ".join(f"{name} {value:.1%}" for name, value in metrics.items() if "/" not in name)
    each = [f"{name} {own['mae']:.3g}" for name, own in _by_part(metrics).items()]
    errors = ", ".join(each) if len(each) <= MOST_TARGETS_IN_A_LINE else f"{metrics['mae']:.3g}"
    return f"mae {errors} ({metrics['relative_mae']:.0%} of predicting the mean)"


def metric_table(metrics: Metrics) -> list[str]:
    """A line for each target, or for each of several classes."""
    parts = _by_part(metrics)
    if len(parts) < (1 if "mae" in metrics else 2):
        return []
    width, style = min(40, max(map(len, parts))), ".4g" if "mae" in metrics else ".1%"
    titles = [_TITLES.get(name, name) for name in next(iter(parts.values()))]
    rows = {"": titles} | {
        name: [format(value, style) for value in own.values()] for name, own in parts.items()
    }
    lines = [
        f"  {name[:width]:<{width}}" + "".join(f"{cell:>13}" for cell in cells)
        for name, cells in rows.items()
    ]
    more = len(parts) - MOST_ROWS
    return [*lines[: MOST_ROWS + 1], *[f"  and {more:,} more, which --json lists"] * (more > 0), ""]


def _by_part(metrics: Metrics) -> dict[str, Metrics]:
    parts: dict[str, Metrics] = defaultdict(dict)
    for key, value in metrics.items():
        metric, slash, part = key.partition("/")
        if slash:
            parts[part][metric] = value
    return parts
