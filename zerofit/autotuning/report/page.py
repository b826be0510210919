"""The report of a search: one HTML file that loads nothing and runs nothing."""

import json
from collections.abc import Iterable, Sequence
from html import escape

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.driver.display import row_of, seconds_text
from zerofit.autotuning.driver.search import Search
from zerofit.autotuning.report import conclusion
from zerofit.autotuning.report.chart import chart
from zerofit.errors import size_text

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --soft: #5d6878; --line: #dde2e9; --paper: #fff; --shade: #f4f6f9;
  --ran: #2563c9; --win: #12805c; --over: #c2410c }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --soft: #9aa5b5; --line: #323a46; --paper: #14181f;
  --shade: #1d232d; --ran: #6ea3f7; --win: #3ec79a; --over: #fb923c } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 980px;
  margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.45em; margin: 0 0 .2em } h2 { font-size: 1.1em; margin: 1.6em 0 .4em }
.soft, th { color: var(--soft) } p { margin: .4em 0 }
pre { background: var(--shade); padding: .7em 1em; border-radius: 6px; white-space: pre-wrap; overflow-wrap: anywhere }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { text-align: left; padding: .3em .6em; border-bottom: 1px solid var(--line); font-weight: normal }
.figure { text-align: right; font-variant-numeric: tabular-nums } td.figure { white-space: nowrap }
.won td { color: var(--win); font-weight: 600 } summary { cursor: pointer; margin: .5em 0 }
svg text { font-size: 13px; fill: var(--soft) } .grid { stroke: var(--line) } .over { fill: var(--over); opacity: .07 }
.limit { stroke: var(--over); stroke-dasharray: 5 4 } .untried { fill: var(--soft); opacity: .4 }
.ran { fill: var(--ran) } .winner { fill: var(--win) } .miss { stroke: var(--ran) }
.before { fill: var(--paper); stroke: var(--ran); stroke-width: 1.5 }
svg .number { fill: var(--paper); font-size: 11px; font-weight: 700; text-anchor: middle; pointer-events: none }
"""
_LEGEND = (
    "Numbers are trials as measured, and the winner is green. A ring is what was predicted before that trial. Grey "
    "dots are the predictions for candidates that did not run."
)
_HEADER = ("trial", "config", "step, predicted", "measured", "peak, predicted", "measured", "outcome")
_SHOWN_CANDIDATES = 15


def _tag(name: str, text: object, kind: str = "") -> str:
    return f"<{name}{kind and f' class={kind}'}>{escape(str(text))}</{name}>"


def _table(header: Sequence[str], rows: Iterable[tuple[Sequence[str], bool]], figures: range) -> str:
    def line(name: str, cells: Sequence[str], won: bool = False) -> str:
        tags = (_tag(name, cell, "figure" * (index in figures)) for index, cell in enumerate(cells))
        return f"<tr{' class=won' * won}>{''.join(tags)}</tr>"

    return f"<div class=scroll><table>{line('th', header)}{''.join(line('td', *row) for row in rows)}</table></div>"


def _folded(summary: str, content: str) -> str:
    return f"<details>{_tag('summary', summary)}{content}</details>"


def _trials(search: Search) -> str:
    numbered = list(enumerate(search.trials, 1))
    table = _table(_HEADER, ((row_of(*each), each[1] is search.winner) for each in numbered), range(2, 6))
    failed = [(number, trial) for number, trial in numbered if trial.result != "ok"]
    return table + "".join(_folded(f"Trial {n}: {t.cause}", _tag("pre", t.output or "No output.")) for n, t in failed)


def _losers(search: Search) -> str:
    """Those that came closest first: the trials, then what fits, and within each the faster."""
    rows: dict[Candidate, tuple[tuple[bool, bool, float], list[str]]] = {}
    for candidate in conclusion.shown_candidates(search):
        figures, rank = ["", ""], (candidate not in search.tried, False, 0.0)
        if search.is_calibrated:
            seconds, peak = search.time.seconds(candidate).mean, search.memory.peak(candidate).mean
            figures = [seconds_text(seconds), size_text(peak)]
            rank = rank[0], peak > search.limit, seconds / search.global_batch(candidate)
        if not search.winner or candidate != search.winner.candidate:
            rows[candidate] = rank, [str(candidate), *figures, search.why_it_lost(candidate)]
    lines = [(cells, False) for _, cells in sorted(rows.values())]
    header = "config", "step, predicted", "peak, predicted", "why it lost"
    first, rest = lines[:_SHOWN_CANDIDATES], lines[_SHOWN_CANDIDATES:]
    more = _folded(f"{len(rest):,} of the others", _table(header, rest, range(1, 3))) if rest else ""
    return _table(header, first, range(1, 3)) + more


def report(search: Search, command: str) -> str:
    survey, winner = search.survey, search.winner
    ranks = survey.ranks * survey.candidate.mesh.ranks_per_batch
    scope = f"{len(search.candidates):,} candidates on {ranks} x {survey.device}, {len(search.trials)} launched"
    summary = conclusion.headline(search) if winner else conclusion.why_nothing_won(search).splitlines()[-1]
    parts = [
        _tag("p", f"zerofit autotune: {scope}", "soft"),
        _tag("h1", str(winner.candidate).capitalize() if winner else "No config won"),
        *(_tag("p", line) for line in (summary, *conclusion.caveats(search))),
    ]
    if winner:
        settings = json.dumps(conclusion.best_settings(search), indent=2, ensure_ascii=False)
        parts += [_tag("pre", command), _folded("The config", _tag("pre", settings))]
    if picture := chart(search):
        parts += [_tag("h2", "Throughput against memory"), picture, _tag("p", _LEGEND, "soft")]
    parts += [_tag("h2", "Trials"), _trials(search), _tag("h2", "Why the others lost"), _losers(search)]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>zerofit autotune</title>'
    return f'<!doctype html>\n<html lang="en">{head}<style>{_STYLE}</style>\n' + "\n".join(parts) + "\n</html>\n"
