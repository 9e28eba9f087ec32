"""The page's sections, in their order."""

import functools
import time
from collections.abc import Callable, Sequence
from importlib import resources

from abreast import __version__
from abreast.diagnosis.finding import listed
from abreast.report.dossier import Dossier
from abreast.report.page.chart import colour, key
from abreast.report.page.curves import curves
from abreast.report.page.gallery import gallery
from abreast.report.page.ledger import ledger_over_time
from abreast.report.page.markup import Content, Markup, stylesheet, tag
from abreast.report.page.plan import plan, recipes
from abreast.report.page.quality import quality
from abreast.report.page.scaling import scaling
from abreast.report.page.verdict import figures, verdict

OPENING = "<!doctype html><!-- abreast report -->"

# The browser itself then holds the page to running nothing and fetching nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def document(dossiers: Sequence[Dossier]) -> str:
    title = listed(dossier.name for dossier in dossiers)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} - abreast"),
        stylesheet(resources.files(__package__).joinpath("style.css").read_text("utf-8")),
    )
    written = time.strftime("%Y-%m-%d %H:%M %Z")
    footer = tag("footer", f"Written by abreast {__version__} at {written}. It does not update itself.")
    body = tag(
        "body", tag("h1", title), _sections(dossiers), footer, kind="several" if len(dossiers) > 1 else None
    )
    return f"{OPENING}{tag('html', head, body, lang='en')}\n"


def _sections(dossiers: Sequence[Dossier]) -> list[Markup]:
    names, several = [key(dossier.name, colour(n)) for n, dossier in enumerate(dossiers)], len(dossiers) > 1

    def side_by_side(part: Callable[[Dossier], Content]) -> Markup:
        columns = (
            tag("div", tag("h3", name) if several else None, part(dossier))
            for dossier, name in zip(dossiers, names, strict=True)
        )
        return tag("div", columns, kind="runs")

    sections: dict[str, Content] = {
        "Verdict": (side_by_side(verdict), figures(dossiers, names)),
        "Training": curves(dossiers),
        "Where the time went": side_by_side(
            functools.partial(ledger_over_time, width=620 if several else 1100)
        ),
        "Scaling": side_by_side(scaling),
        "Plan": side_by_side(plan),
        "Validation": side_by_side(quality),
        "Worst mistakes": side_by_side(gallery),
        "Recipe": recipes(dossiers, names),
    }
    return [
        tag("section", tag("h2", title), content, id=title.lower().replace(" ", "-"))
        for title, content in sections.items()
    ]
