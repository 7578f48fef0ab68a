"""A replay's findings as one self-contained HTML page."""

import re
from collections.abc import Sequence
from importlib.resources import files

import jinja2
import numpy as np
from markupsafe import Markup

from prefixwall.config.promises import promise
from prefixwall.core.rule import PolicyName
from prefixwall.figures import COLOURS, inline_svg, new_figure
from prefixwall.replay.findings import Findings
from prefixwall.replay.size_curve import SIZES
from prefixwall.replay.wording import PLAN, against, lead, named_outcomes, named_rows, sections
from prefixwall.suggestions.display.escaping import visible

_PLAN_COLOUR, _OTHER_COLOUR = "#009E73", "#777777"
# One of our commands, a flag or a setting to make. Any other backtick may be a user's, and stays.
_CODE = re.compile(
    r'`(prefixwall [a-z ]+|publish)`|((?<![\w-])--[a-z][a-z-]+|(?<=[Ss]et )\w+ = "\w+")'
)


def html_report(name: str, findings: Findings, reading_notes: Sequence[str]) -> str:
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    return (
        jinja2.Environment(autoescape=True)
        .from_string(template)
        .render(
            name=visible(name),
            prose=_prose,
            lead=lead(findings),
            sections=sections(findings, len(findings.prefixes)),
            reading_notes=map(visible, reading_notes),
            promises=map(promise, findings.policies),
            charts={
                f"Prefill saved against {against(findings)}": _bars(
                    {name: 100 * row.saved_share for name, row in named_rows(findings).items()},
                    "% of the tokens that the first row must compute",
                ),
                "Hit rate against cache size, if the least recently used block goes first": _curves(
                    findings
                ),
                "KV memory held": _bars(
                    {name: row.kv_blocks for name, row in named_rows(findings).items()},
                    "blocks held at the end",
                ),
            },
            window_hours=findings.study.conditions.settings.window_seconds / 3600,
        )
    )


def _prose(text: str) -> Markup:
    html, end = Markup(), 0
    for code in _CODE.finditer(text):
        html += Markup("{}<code>{}</code>").format(text[end : code.start()], code[1] or code[2])
        end = code.end()
    return html + text[end:]


def _colour(name: str) -> str:
    return _PLAN_COLOUR if name == PLAN else COLOURS.get(name, _OTHER_COLOUR)


def _bars(values: dict[str, float], label: str) -> str:
    figure, (axes,) = new_figure(height=2.6)
    axes.barh(list(values), list(values.values()), color=list(map(_colour, values)))
    axes.set_xlabel(label)
    axes.invert_yaxis()
    return inline_svg(figure)


def _curves(findings: Findings) -> str:
    study = findings.study
    figure, (axes,) = new_figure()
    # A curve leaves eviction out, so that of isolate or of a scope often repeats an earlier one.
    drawn: set[bytes] = set()
    for (name, outcome), marker in zip(named_outcomes(findings).items(), "^vosD+x1", strict=False):
        hits = np.sum([curve.hits() for curve in outcome.curves], axis=0)
        if hits.tobytes() in drawn and name not in (PLAN, PolicyName.OPEN, PolicyName.SELECTIVE):
            continue
        drawn.add(hits.tobytes())
        needed = max(curve.distinct_blocks for curve in outcome.curves)
        shown = SIZES.searchsorted(needed) + 1
        rates = 100 * hits[:shown] / study.timeline.blocks
        axes.plot(
            SIZES[:shown], rates, marker=marker, markersize=4, label=name, color=_colour(name)
        )
    axes.set(xscale="log", xlabel="cache size, blocks", ylabel="hit rate, %", ylim=(0, None))
    # Plain numbers and no minor ticks: typesetting powers of ten takes longer than all the rest.
    axes.minorticks_off()
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(frameon=False)
    return inline_svg(figure)
