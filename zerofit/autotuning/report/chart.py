"""Throughput against memory, as SVG."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.driver.search import Search
from zerofit.autotuning.report.conclusion import shown_candidates

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 400, 64, 20, 28, 48
_MIB = 2**20

Point = tuple[float, float]
"""Bytes, and samples a second."""


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    stop: float

    def __call__(self, value: float) -> str:
        return f"{self.start + (value - self.low) / (self.high - self.low) * (self.stop - self.start):.1f}"

    def ticks(self, unit: float = 1) -> Iterator[tuple[str, str]]:
        rough = (self.high - self.low) / unit / 7
        step = next(size for size in (k * 10 ** math.floor(math.log10(rough)) for k in (1, 2, 5, 10)) if size >= rough)
        for index in range(math.ceil(self.low / unit / step), math.floor(self.high / unit / step) + 1):
            yield self(index * step * unit), f"{index * step:,g}"


def _frame(x: _Axis, y: _Axis, limit: int, what: str) -> Iterator[str]:
    unit, name = (1024 * _MIB, "GiB") if limit > 4096 * _MIB else (_MIB, "MiB")
    yield f'<rect class="over" x="{x(limit)}" y="{_TOP}" width="{x.stop - float(x(limit))}" height="{y.start - _TOP}"/>'
    for at, label in y.ticks():
        yield f'<path class="grid" d="M{x.start} {at}H{x.stop}"/>'
        yield f'<text x="{_LEFT - 8}" y="{at}" dy="4" text-anchor="end">{label}</text>'
    for at, label in x.ticks(unit):
        yield f'<text x="{at}" y="{y.start + 18}" text-anchor="middle">{label}</text>'
    yield f'<path class="limit" d="M{x(limit)} {_TOP}V{y.start}"/>'
    yield f'<text x="{x(limit)}" y="{_TOP - 8}" text-anchor="middle">limit</text>'
    yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 6}" text-anchor="middle">peak memory of a rank, {name}</text>'
    yield f'<text transform="translate(14 {_HEIGHT / 2}) rotate(-90)" text-anchor="middle">{what} a second</text>'


def chart(search: Search) -> str:
    def predicted(candidate: Candidate) -> Point:
        return search.memory.peak(candidate).mean, search.throughput(candidate, search.time.seconds(candidate).mean)

    untried = (
        {c: predicted(c) for c in shown_candidates(search) if c not in search.tried} if search.is_calibrated else {}
    )
    untried = {candidate: point for candidate, point in untried.items() if point[0] < 2 * search.limit}
    ran = {
        number: (trial, trial.candidate, (trial.peak, search.throughput(trial.candidate, trial.step_seconds)))
        for number, trial in enumerate(search.trials, 1)
        if trial.candidate and trial.findings.timing
    }
    before = {
        number: (trial.predicted_peak, search.throughput(candidate, trial.predicted_seconds))
        for number, (trial, candidate, _) in ran.items()
        if trial.predicted_peak and trial.predicted_seconds
    }
    if not (points := [*untried.values(), *before.values(), *(point for *_, point in ran.values())]):
        return ""
    peaks = [search.limit, *(peak for peak, _ in points)]
    margin = (max(peaks) - min(peaks)) / 20 + _MIB
    x = _Axis(min(peaks) - margin, max(peaks) + margin, _LEFT, _WIDTH - _RIGHT)
    y = _Axis(0, 1.1 * max(rate for _, rate in points), _HEIGHT - _BOTTOM, _TOP)

    def dot(kind: str, point: Point, radius: int, title: object) -> str:
        place = f'cx="{x(point[0])}" cy="{y(point[1])}" r="{radius}"'
        return f'<circle class="{kind}" {place}><title>{escape(str(title))}</title></circle>'

    parts = list(_frame(x, y, search.limit, "samples" if search.survey.candidate.micro_batch else "micro-batches"))
    parts += [dot("untried", point, 3, candidate) for candidate, point in untried.items()]
    for number, guess in before.items():
        *_, point = ran[number]
        parts.append(f'<path class="miss" d="M{x(guess[0])} {y(guess[1])}L{x(point[0])} {y(point[1])}"/>')
        parts.append(dot("before", guess, 4, f"predicted for trial {number}"))
    for number, (trial, candidate, point) in sorted(ran.items(), key=lambda entry: entry[1][0] is search.winner):
        parts.append(dot("winner" if trial is search.winner else "ran", point, 9, candidate))
        parts.append(f'<text class="number" x="{x(point[0])}" y="{y(point[1])}" dy="4">{number}</text>')
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="throughput against memory">'
    return f"{opening}{''.join(parts)}</svg>"
