"""Draw figures that scripts/bench --json saved, as one SVG that reads on light and dark pages.

A figure from elsewhere, such as a GPU's, needs the same form, in which "limit" is optional:
{"KEY": {"title": "...", "unit": "tokens/s", "values": {"Lockstep": [ROUND, ...], "PEER": [...]}, "limit": 0}}
.page { fill: var(--page); stroke: var(--edge) } .ink { fill: var(--ink) } .faint { fill: var(--faint) }
.ours { fill: var(--ours) } .theirs { fill: var(--theirs) }
.value { fill: var(--ink); stroke: var(--page); stroke-width: 6; stroke-linejoin: round; paint-order: stroke }
.range { stroke: var(--ink); stroke-width: 1.5 } .limit { stroke: var(--faint); stroke-dasharray: 3 3 }
"""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

WIDTH, MARGIN, NAMES, BARS = 760, 20, 150, 430  # the last two are the widths of columns
HEADING, LINE, BAR, GAP = 26, 24, 16, 14
# The page, its edge, ink, faint ink, our bars and the peers'.
LIGHT = ("#ffffff", "#d1d9e0", "#1f2328", "#59636e", "#0969da", "#afb8c1")
DARK = ("#0d1117", "#3d444d", "#f0f6fc", "#9198a1", "#4493f8", "#656c76")


def theme(page: str, edge: str, ink: str, faint: str, ours: str, theirs: str) -> str:
    """A page's theme need not be the one that an image is told of, so the chart brings its own background."""
    return (
        f".page {{ fill: {page}; stroke: {edge} }} .ink {{ fill: {ink} }} .faint {{ fill: {faint} }} "
        f".ours {{ fill: {ours} }} .theirs {{ fill: {theirs} }} .range {{ stroke: {ink} }} "
        f".limit {{ stroke: {faint}; stroke-dasharray: 3 3 }} "
        f".value {{ fill: {ink}; stroke: {page}; stroke-width: 6; stroke-linejoin: round; paint-order: stroke }}"
    )


def text(x: float, y: float, words: str, style: str = "", kind: str = "ink") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{kind}" style="{style}">{escape(words)}</text>'


def bars(figure: dict[str, Any]) -> list[tuple[str, list[float]]]:
    """Lockstep, and then each peer at its best. What follows a comma in a name says how it was run."""
    best: dict[str, list[float]] = {}
    for name, rounds in sorted(figure["values"].items(), key=lambda item: -median(item[1])):
        best.setdefault(name.partition(",")[0], rounds)
    return sorted(best.items(), key=lambda item: item[0] != "Lockstep")


def ratio(ours: list[float], theirs: list[float]) -> float:
    """Round by round, as scripts/bench prints it, if the two took turns."""
    if len(ours) == len(theirs):
        return median(a / b for a, b in zip(ours, theirs, strict=True))
    return median(ours) / median(theirs)


def panel(figure: dict[str, Any], top: int) -> Iterator[str]:
    rows, left = bars(figure), MARGIN + NAMES
    limit = figure.get("limit", 0)
    scale = BARS / max(limit, *(max(rounds) for _, rounds in rows))
    yield text(MARGIN, top + 14, figure["title"][:1].upper() + figure["title"][1:], "font-weight:600")
    yield text(WIDTH - MARGIN, top + 14, figure["unit"], "text-anchor:end", "faint")
    top += HEADING
    if limit:
        x = left + limit * scale
        yield f'<path d="M{x:.0f} {top}v{len(rows) * LINE - (LINE - BAR)}" class="limit"/>'
        yield text(x + 6, top + (len(rows) - 1) * LINE + 13, f"limit {limit:,.0f}", kind="faint")
    for i, (name, rounds) in enumerate(rows):
        y, ours = top + i * LINE, name == "Lockstep"
        weight = "font-weight:600" if ours else ""
        yield text(left - 10, y + 13, name, f"text-anchor:end;{weight}")
        width, kind = median(rounds) * scale, "ours" if ours else "theirs"
        yield f'<rect x="{left}" y="{y}" width="{width:.1f}" height="{BAR}" rx="2" class="{kind}"/>'
        yield f'<path d="M{left + min(rounds) * scale:.1f} {y + BAR // 2}H{left + max(rounds) * scale:.1f}" class="range"/>'
        label = f"{median(rounds):,.0f}"
        if ours and len(rows) > 1:
            label += f" ({ratio(rounds, rows[1][1]):.1f}\N{MULTIPLICATION SIGN})"
        yield text(left + max(rounds) * scale + 6, y + 13, label, weight, "value")


def draw(figures: list[dict[str, Any]], caption: str) -> str:
    parts, y = list[str](), MARGIN
    for figure in figures:
        parts += panel(figure, y)
        y += HEADING + len(bars(figure)) * LINE + GAP
    for line in (caption, "Bars are medians, and lines span the rounds. Each ratio is to the fastest peer."):
        if line:
            parts.append(text(MARGIN, y + 8, line, "font-size:12px", "faint"))
            y += 18
    height = y + MARGIN // 2
    summary = ". ".join(
        f"{figure['title']}, {figure['unit']}: "
        + ", ".join(f"{name} {median(each):,.0f}" for name, each in bars(figure))
        for figure in figures
    )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {height}" role="img">',
            f"<desc>{escape(summary)}</desc>",
            "<style>text { font-family: system-ui, sans-serif; font-size: 13px }",
            theme(*LIGHT),
            f"@media (prefers-color-scheme: dark) {{ {theme(*DARK)} }}</style>",
            f'<rect x=".5" y=".5" width="{WIDTH - 1}" height="{height - 1}" rx="6" class="page"/>',
            *parts,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="of figures")
    parser.add_argument(
        "--figures", nargs="+", required=True, metavar="KEY[=TITLE]", help="rates to draw, such as batch/bfloat16"
    )
    parser.add_argument("--caption", default="", help="a line at the foot, such as the machine")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()

    known = {key: figure for file in args.files for key, figure in json.loads(file.read_text()).items()}
    rates = {key: figure for key, figure in known.items() if figure["unit"].endswith("/s")}
    figures = []
    for key, _, title in (each.partition("=") for each in args.figures):
        if key not in rates:
            parser.error(f"there is no rate {key}; the files have {', '.join(rates)}")
        figures.append(rates[key] | {"title": title or rates[key]["title"]})
    args.output.write_text(draw(figures, args.caption))


if __name__ == "__main__":
    main()
