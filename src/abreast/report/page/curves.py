"""Loss, scores and rate over the training, with all runs in each chart."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from abreast.recipe import METRICS
from abreast.report.dossier import Dossier
from abreast.report.page.axis import Axis, number, percent
from abreast.report.page.chart import Point, Series, chart, colour
from abreast.report.page.markup import Markup, aside, left_out, tag
from abreast.report.scores import SHARES, has_rare_classes

MOST_POINTS = 300  # about one a pixel


def curves(dossiers: Sequence[Dossier]) -> Iterator[Markup]:
    histories = [dossier.history for dossier in dossiers]
    if not any(history.losses for history in histories):
        yield left_out("No step has been logged yet.")
        return
    charts = [_chart("Training loss", dossiers, [[(s.step, s.loss) for s in h.losses] for h in histories])]
    for name in dict.fromkeys(name for dossier in dossiers for name in _telling_metrics(dossier)):
        scores = [[(s.step, s.metrics[name]) for s in h.scores if name in s.metrics] for h in histories]
        # With five classes or fewer, top5 is always perfect.
        if any(name != "top5" or value < 1 for own in scores for _, value in own):
            charts.append(
                _chart(f"Validation {name}", dossiers, scores, percent if name in SHARES else number)
            )
    charts.append(_chart("Learning rate", dossiers, [[(s.step, s.lr) for s in h.losses] for h in histories]))
    yield tag("div", charts, kind="charts")
    for dossier in dossiers:
        if restarts := _restarts(dossier):
            steps = ", ".join(f"{step:,}" for step in restarts)
            yield aside(
                f"{dossier.name} went on from step {steps}. What it had logged of later steps is void."
            )
        if not dossier.history.scores:
            stints = dossier.history.stints
            cause = (
                "it has no validation images"
                if stints and not stints[-1].start.val_images
                else "none is logged yet"
            )
            yield aside(f"{dossier.name} has no curve of scores: {cause}.")


def _telling_metrics(dossier: Dossier) -> list[str]:
    """Among classes of one size, accuracy says it all."""
    recipe = dossier.run.recipe
    is_even = recipe.task == "classify" and not has_rare_classes(dossier.metrics)
    return [recipe.metric, *(("top1", "top5") if is_even else METRICS[recipe.task])]


def _chart(
    title: str,
    dossiers: Sequence[Dossier],
    curves: Sequence[Sequence[Point]],
    text: Callable[[float], str] = number,
) -> Markup:
    """Steps of different sizes cannot be compared, so then images stand in for them."""
    recipes, alone = [dossier.run.recipe for dossier in dossiers], len(dossiers) == 1
    by_images = len({recipe.batch_size for recipe in recipes}) > 1
    units = [recipe.batch_size if by_images else 1 for recipe in recipes]
    series = [
        Series(
            "" if alone else dossier.name, _thinned([(step * unit, value) for step, value in own]), colour(n)
        )
        for n, (dossier, unit, own) in enumerate(zip(dossiers, units, curves, strict=True))
        if own
    ]
    reached = [dossier.history.step * unit for dossier, unit in zip(dossiers, units, strict=True)]
    x = Axis.counting(
        max(*reached, *(each.points[-1][0] for each in series)), "images" if by_images else "step"
    )
    y = Axis.over((value for each in series for _, value in each.points), text=text)
    return chart(title, x, y, series, _restarts(dossiers[0]) if alone else ())


def _restarts(dossier: Dossier) -> list[int]:
    """Those that a later one has not gone back on."""
    steps = [stint.start.step for stint in dossier.history.stints[1:]]
    return sorted({step for n, step in enumerate(steps) if step == min(steps[n:])})


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    if len(points) <= MOST_POINTS:
        return points
    return [(part[-1, 0], part[:, 1].mean()) for part in np.array_split(np.array(points), MOST_POINTS)]
