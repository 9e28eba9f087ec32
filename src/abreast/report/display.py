"""Shows a run's events on stderr: as a live view on a terminal, and as plain lines anywhere else."""

import contextlib
import dataclasses
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from abreast.hardware.streams import safe_stderr
from abreast.report.text import (
    BAR_WIDTH,
    ON_CACHED_FEATURES,
    closing_lines,
    duration,
    is_skipped,
    opening_lines,
    plan_text,
    printable,
    sample_noun,
    speed_text,
    stage_lines,
    validation_line,
)
from abreast.runs.events import (
    Event,
    EventSink,
    Finished,
    Note,
    Preparing,
    Problem,
    Progress,
    Scored,
    Started,
    Stepped,
)
from abreast.runs.folder import open_run
from abreast.runs.ledger import Ledger, training_seconds

# Without a terminal, the first progress line comes after this delay, and the others at this interval.
FIRST_LINE_SECONDS = 3.0
LINE_SECONDS = 10.0
LIVE_REFRESH_SECONDS = 0.1
MAX_PROBLEMS_SHOWN = 20
MAX_NUMBERS_SHOWN = 4  # of those that a user's step logs
# Speed is averaged over this many `Progress` events: about ten seconds, or as many steps if those are slow.
PROGRESS_WINDOW = 40


def stderr_console() -> Console:
    return Console(file=safe_stderr(), markup=False, highlight=False, emoji=False, force_jupyter=False)


@contextlib.contextmanager
def display() -> Iterator[EventSink]:
    """Yields a `Display`, with a live view if stderr is a terminal."""
    console = stderr_console()
    if not console.is_terminal or console.is_dumb_terminal:
        yield Display(console, None)
        return
    with Live(Text("starting", "dim"), console=console, transient=True, auto_refresh=False) as live:
        live.refresh()
        yield Display(console, live)


class Display:
    """An event sink that prints. Without a `live` view, it prints a line of progress now and then."""

    def __init__(self, console: Console, live: Live | None) -> None:
        self._console = console
        self._live = live
        self._recent = _RecentProgress()
        self._next_update = time.monotonic() + (0 if live else FIRST_LINE_SECONDS)
        self._earlier_images = 0  # of the stages before the current one
        self._problems = 0
        self._has_failed = False
        self._task: str | None = None  # known once the run has started

    def __call__(self, event: Event) -> None:
        """Never raises, since the work must outlive its display."""
        try:
            self._show(event)
        except Exception:
            if not self._has_failed:
                self._has_failed = True
                with contextlib.suppress(Exception):
                    self._print("note    The display has failed, and the work goes on.", style="yellow")
                    self._print(*traceback.format_exc().splitlines())

    def _show(self, event: Event) -> None:
        match event:
            case Note(is_warning=True):
                self._print(f"WARNING {event.text}", style="bold red")
            case Note():
                self._print(f"note    {event.text}", style="yellow")
            case Problem():
                self._show_problem(event)
            case Preparing():
                self._show_preparation(event)
            case Started():
                self._show_start(event)
            case Stepped():
                self._recent.stepped = event
            case Progress():
                earlier = self._earlier_images if event.stage == "training" else 0
                event = dataclasses.replace(event, done=event.done - earlier, total=event.total - earlier)
                self._recent.add(event)
                if event.replica == self._recent.first_replica:
                    self._show_progress(event)
            case Scored() if self._task:
                self._print(validation_line(self._task, event))
            case Finished():
                self._show_finish(event)

    def _print(self, *lines: str, style: str | None = None) -> None:
        for line in lines:
            self._console.print(printable(line).rstrip(), style=style, soft_wrap=True)

    def _show_problem(self, problem: Problem) -> None:
        self._problems += 1
        if self._problems <= MAX_PROBLEMS_SHOWN:
            label = "skipped" if is_skipped(problem) else problem.kind
            self._print(f"{label:<7} {problem.path}: {problem.reason}", style="yellow")
        elif self._problems == MAX_PROBLEMS_SHOWN + 1:
            self._print("skipped more images; `abreast data` lists them all", style="yellow")

    def _show_preparation(self, preparing: Preparing) -> None:
        if time.monotonic() < self._next_update:
            return
        self._next_update = time.monotonic() + (LIVE_REFRESH_SECONDS if self._live else LINE_SECONDS)
        done = f"{preparing.done / preparing.total:.0%}" if preparing.total else f"{preparing.done:,}"
        if self._live:
            grid = Table.grid(padding=(0, 1))
            bar = ProgressBar(preparing.total, preparing.done, BAR_WIDTH)
            grid.add_row(Text(printable(preparing.what)), bar, done)
            self._live.update(grid, refresh=True)
        else:
            self._print(f"{preparing.what}: {done}")

    def _show_start(self, started: Started) -> None:
        earlier_images = started.recipe.first_step * started.recipe.batch_size
        if not self._task:
            self._print(*opening_lines(started))
        elif earlier_images != self._earlier_images:
            self._print(*stage_lines(started))
        else:  # a restart after a failure, in which only the plan and the step can differ
            self._print(f"plan    {plan_text(started.plan)}", f"run     from step {started.step:,}")
        self._earlier_images = earlier_images
        self._task = started.recipe.task
        self._recent = _RecentProgress(sample_noun(self._task))
        self._next_update = time.monotonic() + LINE_SECONDS

    def _show_progress(self, progress: Progress) -> None:
        if self._live:
            self._live.update(self._live_view(progress), refresh=True)
        elif time.monotonic() >= self._next_update:
            self._next_update = time.monotonic() + LINE_SECONDS
            self._print(f"{progress.stage}: {self._recent.summary()}")

    def _show_finish(self, finished: Finished) -> None:
        if self._live:
            self._live.update("", refresh=True)
        # A run that was finished already reports its result without starting.
        task = self._task or open_run(Path(finished.run)).recipe.task
        self._print(*closing_lines(task, finished))

    def _live_view(self, progress: Progress) -> RenderableType:
        """Returns a progress bar, and for each replica a bar of the share of its time that it computes."""
        grid = Table.grid(padding=(0, 1))
        grid.add_row(
            progress.stage, ProgressBar(progress.total, progress.done, BAR_WIDTH), self._recent.summary()
        )
        for replica, ledger in self._recent.ledgers().items():
            if total := sum(ledger.values()):
                bar = ProgressBar(
                    total, ledger["compute"], BAR_WIDTH, complete_style="green", finished_style="green"
                )
                longest = sorted(ledger, key=lambda phase: -ledger[phase])[:3]
                shares = ", ".join(f"{phase} {ledger[phase] / total:.0%}" for phase in longest)
                grid.add_row(f"replica {replica}", bar, Text(shares, "dim"))
        return grid


class _RecentProgress:
    """The latest loss, and each replica's last few `Progress` events, which give the current speed."""

    def __init__(self, noun: str = "image") -> None:
        self._noun = noun
        self._has_cached_features = False
        self._windows: dict[int, deque[Progress]] = defaultdict(lambda: deque(maxlen=PROGRESS_WINDOW))
        self.stepped: Stepped | None = None

    def add(self, progress: Progress) -> None:
        self._has_cached_features |= progress.stage == "features"
        window = self._windows[progress.replica]
        if window and window[-1].stage != progress.stage:
            window.clear()
        window.append(progress)

    @property
    def first_replica(self) -> int:
        return min(self._windows)

    def summary(self) -> str:
        """Returns the share that is done, the loss, the speed and the time left."""
        window = self._windows[self.first_replica]
        first, last = window[0], window[-1]
        parts = [f"{last.done / last.total:.0%}"]
        if self.stepped:
            parts.append(f"loss {self.stepped.loss:.3f}")
            numbers = list(self.stepped.metrics.items())[:MAX_NUMBERS_SHOWN]
            parts += [f"{printable(name)} {value:.4g}" for name, value in numbers]
        seconds = training_seconds(last.ledger) - training_seconds(first.ledger)
        if seconds > 0:
            speed = (last.done - first.done) / seconds
            on_what = ON_CACHED_FEATURES if self._has_cached_features and last.stage == "training" else ""
            parts += [
                speed_text(speed, noun=self._noun) + on_what,
                f"{duration((last.total - last.done) / speed)} left",
            ]
        return ", ".join(parts)

    def ledgers(self) -> dict[int, Ledger]:
        """Returns how each replica has spent its time within the window."""
        return {
            replica: {
                phase: seconds - window[0].ledger[phase] for phase, seconds in window[-1].ledger.items()
            }
            for replica, window in sorted(self._windows.items())
        }
