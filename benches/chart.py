"""Draws docs/speed.svg from the first table of docs/benchmarks.md."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, WIDTH, ROW, LARGEST = 430, 320, 21, 64


def main() -> None:
    table = (DOCS / "benchmarks.md").read_text().split("\n\n|", 1)[1].split("\n\n")[0]
    rows = re.findall(r"\| (.+?) \| (.+?) \| ([\d.]+)× \|", table.replace("`", ""))
    bottom = ROW * len(rows) + 10

    def place(ratio: float) -> float:
        return round(LEFT + WIDTH * math.log(ratio, LARGEST), 1)

    parts = ['<rect width="100%" height="100%" fill="#fff" rx="6"/>']
    for ratio in (1, 2, 4, 8, 16, 32, LARGEST):
        parts.append(f'<path d="M{place(ratio)} 6V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{place(ratio)}" y="{bottom + 15}" text-anchor="middle">{ratio}×</text>')
    for number, (work, peer, ratio) in enumerate(rows):
        top, end = 10 + ROW * number, place(float(ratio))
        label = f'{escape(work)} <tspan fill="#777">vs {escape(peer)}</tspan>'
        parts.append(f'<text x="{LEFT - 8}" y="{top + 12}" text-anchor="end">{label}</text>')
        parts.append(f'<rect x="{LEFT}" y="{top}" width="{end - LEFT:.1f}" height="15" fill="#2a7de1"/>')
        parts.append(f'<text x="{end + 5:.1f}" y="{top + 12}" font-weight="bold">{ratio}×</text>')
    size = f'viewBox="0 0 800 {bottom + 24}" width="800" font-family="sans-serif" font-size="12.5"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} fill="#222">', *parts, "</svg>\n"]
    (DOCS / "speed.svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
