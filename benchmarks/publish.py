"""Putting a table of ratios into docs/performance.md, and drawing it."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LABELS, BARS, LINE = 270, 440, 18  # pixels


def publish(heading, table, chart, ratios):
    """Replace the first table under a heading, and draw each (name, ratio) into a chart."""
    page = DOCS / "performance.md"
    before, title, rest = page.read_text().partition(f"## {heading}\n")
    rest = re.sub(r"(^\|.*\n)+", lambda _: table + "\n", rest, count=1, flags=re.MULTILINE)
    page.write_text(before + title + rest)
    (DOCS / chart).write_text(bar_chart(ratios))


def bar_chart(ratios):
    """Return an SVG of bars that start at 1x, on a logarithmic scale."""
    powers = [0, 1, *(math.log2(ratio) for _, ratio in ratios)]
    low, high, height = math.floor(min(powers)), math.ceil(max(powers)), LINE * (len(ratios) + 3)

    def x_of(ratio):
        return round(LABELS + BARS * (math.log2(ratio) - low) / (high - low))

    def text(x, y, anchor, words):
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [text(LABELS + BARS // 2, 14, "middle", "Speed, relative to the fastest peer")]
    for power in range(low, high + 1):
        x, colour = x_of(2**power), "#555" if power in (0, 1) else "#ddd"
        parts.append(f'<path d="M{x} {2 * LINE}V{height - LINE}" stroke="{colour}"/>')
        parts.append(text(x, 32, "middle", f"{2**power}x" if power >= 0 else f"1/{2**-power}"))
    for row, (name, ratio) in enumerate(ratios):
        y, (left, right) = LINE * (row + 2), sorted((x_of(1), x_of(ratio)))
        colour = "#c44" if ratio < 1 else "#27b"
        parts.append(f'<path d="M{left} {y + 3}H{right}v12H{left}" fill="{colour}"/>')
        parts.append(text(LABELS - 8, y + 13, "end", name))
        parts.append(text(right + 4, y + 13, "start", f"{ratio:.2f}x"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABELS + BARS + 50}" height="{height}" '
        'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
