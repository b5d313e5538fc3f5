"""Draws docs/speed.svg from the figures for a disk in docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_PANELS = {"Delay to a waiting step": "A save delays a waiting step by", "Save": "Save, synced", "Restore": "Restore"}
_LEFT, _TOP, _PANEL, _BAR, _ROW = 140, 58, 245, 180, 26

Figures = dict[str, dict[str, float]]


def read(page: str) -> Figures:
    """The medians, by column and contender."""
    (table,) = re.findall(r"^\| 1\.5 GB on disk.*\n(?:\|.*\n)+", page, re.MULTILINE)
    heading, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    rows = [row for row in rows if not row[0].startswith("Plain")]
    return {column: {row[0]: float(row[heading.index(column)].split()[0]) for row in rows} for column in _PANELS}


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(figures: Figures) -> str:
    names = list(figures["Save"])
    width, height = _LEFT + _PANEL * len(figures), _TOP + _ROW * len(names) + 8
    shapes = [
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        text(12, 22, "GPT-2 small with Adam (1.5 GB) on a local disk. Median seconds: less is better", 'fill="#555"'),
        *(text(_LEFT - 8, _TOP + _ROW * row + 14, name, 'text-anchor="end"') for row, name in enumerate(names)),
    ]
    for panel, (column, results) in enumerate(figures.items()):
        x, scale = _LEFT + _PANEL * panel, _BAR / max(results.values())
        shapes.append(text(x, _TOP - 9, _PANELS[column], 'font-weight="bold"'))
        for row, (name, median) in enumerate(results.items()):
            y, length = _TOP + _ROW * row, max(median, 0) * scale
            colour = "#1565c0" if name == "Shardpoint" else "#b0b7bf"
            shapes.append(f'<rect x="{x}" y="{y}" width="{length:.1f}" height="19" fill="{colour}"/>')
            shapes.append(text(x + length + 5, y + 14, f"{median:.2f}"))
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    return "\n".join([start, *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(read((DOCS / "performance.md").read_text())))
