"""A run's report as one page, with no script and nothing to fetch."""

from html import escape
from pathlib import Path
from string import Template

from shardpoint_orchestrator.output import printable
from shardpoint_orchestrator.report.account import PARTS, Account, duration, headline, remarks, share, stage_rows
from shardpoint_orchestrator.report.curves import Curve
from shardpoint_orchestrator.report.starts import SETBACKS

_WIDTH, _LEFT, _RIGHT = 900, 64, 16
_MAX_POINTS = 800
_MAX_CURVES = 12
_MAX_ROWS = 200


def _text(value: object) -> str:
    return escape(printable(str(value)))


def render(account: Account) -> str:
    curves = [(name, curve) for name, curve in account.curves.items() if len(curve)]
    curves = sorted(curves, key=lambda item: item[0] != "loss")[:_MAX_CURVES]
    return Template((Path(__file__).parent / "templates" / "report.html").read_text("utf-8")).substitute(
        run=_text(account.run),
        headline=_text(headline(account)),
        bar="".join(f'<span class="{part}" style="width:{share(account, part):.3%}"></span>' for part in PARTS),
        parts="".join(
            f'<tr><td><i class="{part}"></i>{label}</td><td>{duration(account.seconds[part])}</td>'
            f"<td>{share(account, part):.1%}</td></tr>"
            for part, label in PARTS.items()
        ),
        stages="".join(
            "<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) + "</tr>"
            for row in (stage_rows(account) if account.starts else ())
        ),
        remarks="".join(f"<p>{_text(line)}</p>" for line in remarks(account)),
        timeline=_timeline(account),
        curves="".join(f"<h2>{_text(name)}</h2>{_curve(account, curve)}" for name, curve in curves),
        happenings=_happenings(account),
    )


def _x(fraction: float) -> float:
    return round(_LEFT + fraction * (_WIDTH - _LEFT - _RIGHT), 1)


def _picture(height: int, label: str, shapes: list[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'


def _axis(y: int, labels: list[str]) -> str:
    anchors = ["start", *["middle"] * (len(labels) - 2), "end"]
    return "".join(
        f'<text x="{_x(n / (len(labels) - 1))}" y="{y}" text-anchor="{anchors[n]}">{label}</text>'
        for n, label in enumerate(labels)
    )


def _timeline(account: Account) -> str:
    wall = account.wall or 1.0
    most = max((span.workers for span in account.attempts), default=1)
    shapes = ['<text x="0" y="62">workers</text><text x="0" y="96">saves</text>']
    for span in account.attempts:
        left, width, height = (
            _x(span.begin / wall),
            _x(span.end / wall) - _x(span.begin / wall),
            50 * span.workers / most,
        )
        shapes.append(
            f'<rect class="useful" x="{left}" y="{74 - height:.1f}" width="{max(width, 1):.1f}" height="{height:.1f}">'
            f"<title>{span.workers} workers, from step {span.step} ({_text(span.source)})</title></rect>"
            + f'<text class="inside" x="{left + 5}" y="69">{span.workers}</text>'
            * (width > 24)
        )
    for mark in (mark for mark in (*account.checkpoints, *account.marks[-3000:]) if mark["kind"] != "skip"):
        x, title = _x(mark["at"] / wall), f"<title>{_text(mark['kind'])} at step {_text(mark['step'])}</title>"
        top, bottom = (84, 100) if mark["kind"] == "checkpoint" else (8, 74)
        shapes.append(f'<line class="{_text(mark["kind"])}" x1="{x}" x2="{x}" y1="{top}" y2="{bottom}">{title}</line>')
    shapes.append(_axis(120, [duration(wall * n / 4) for n in range(5)]))
    return _picture(126, "Attempts, setbacks and checkpoints over time", shapes)


def _curve(account: Account, curve: Curve) -> str:
    points = curve.means(_MAX_POINTS)
    if not points:
        return "<p>No finite value.</p>"
    last = max(account.steps.last_step, 1)
    low, high = min(value for _, value in points), max(value for _, value in points)

    def y(value: float) -> float:
        return round(190 - 180 * ((value - low) / (high - low) if high > low else 0.5), 1)

    shapes = []
    for value in {low + (high - low) * n / 4 for n in range(5)}:
        shapes.append(f'<line class="grid" x1="{_LEFT}" x2="{_x(1)}" y1="{y(value)}" y2="{y(value)}"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y(value) + 4}" text-anchor="end">{value:.4g}</text>')
    for x, kind in {(_x(min(m["step"] / last, 1)), m["kind"]) for m in account.marks if m["kind"] in SETBACKS}:
        shapes.append(f'<line class="{kind} faint" x1="{x}" x2="{x}" y1="10" y2="190"/>')
    shapes.append(f'<polyline points="{" ".join(f"{_x(step / last)},{y(value)}" for step, value in points)}"/>')
    shapes += [
        f'<circle cx="{_x(step / last)}" cy="{y(value)}" r="2.5"/>' for step, value in points if len(points) < 40
    ]
    shapes.append(_axis(212, [f"{'step ' * (n == 0)}{round(last * n / 4):,}" for n in range(5)]))
    return _picture(220, "By step", shapes)


def _happenings(account: Account) -> str:
    rows = [(span.begin, span.step, f"{span.workers} workers start ({span.source})") for span in account.attempts]
    rows += [(mark["at"], mark["step"], mark["cause"].partition("\n")[0]) for mark in account.marks if "cause" in mark]
    cells = (
        f"<tr><td>{_text(what)}</td><td>{duration(at)}</td><td>{_text(step)}</td></tr>"
        for at, step, what in sorted(rows)[-_MAX_ROWS:]
    )
    return "".join(cells)
