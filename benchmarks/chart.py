"""One chart of the race: how many times better than the best peer we are on each workload."""

import math

# For each workload, the figure that it is about, and whether more is better.
FIGURES = {
    "burst": ("chunks_per_s", True),
    "bursts": ("chunks_per_s", True),
    "chat": ("cpu_us", False),
    "busy": ("cpu_us", False),
    "quiet": ("p50_ms", False),
    "fanout": ("cpu_us", False),
    "solo": ("p50_ms", False),
    "unfollowed": ("cpu_us", False),
    "resume": ("catch_up_ms", False),
    "short": ("streams_per_s", True),
}
LABELS = {"chunks_per_s": "chunks a second", "streams_per_s": "streams a second", "cpu_us": "CPU"}
LABELS |= {"p50_ms": "median delay", "catch_up_ms": "time to catch up"}
COLOURS = {"ours-gevent": "#4f46e5", "ours-threads": "#0d9488"}
EVEN, DOUBLING = 340, 55  # where a ratio of one stands, and how far a doubling is, in pixels


def text(x, y, words, attributes=""):
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{words}</text>'


def svg(results):
    parts, y = (
        [text(10, 22, "Times better than the best peer in the run (log scale; left of the line, we lose)")],
        62,
    )
    for n, (system, colour) in enumerate(COLOURS.items()):
        parts.append(text(10 + 80 * n, 44, f"■ {system.removeprefix('ours-')}", f'fill="{colour}"'))
    for name, (column, more) in FIGURES.items():
        scores = {system: row[column] ** (1 if more else -1) for system, row in results[name].items()}
        best = max(score for system, score in scores.items() if system not in COLOURS)
        parts.append(text(10, y + 17, f"{name}: {LABELS[column]}"))
        for system, colour in COLOURS.items():
            ratio = scores[system] / best
            left, right = sorted([EVEN, EVEN + DOUBLING * math.log2(ratio)])
            parts.append(
                f'<rect x="{left:.0f}" y="{y}" width="{right - left:.0f}" height="12" fill="{colour}"/>'
            )
            parts.append(text(right + 6, y + 11, f"{ratio:.{1 if ratio > 3 else 2}f}", 'font-size="11"'))
            y += 14
        y += 10
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y}"'
        ' font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + f'\n<path d="M{EVEN} 54V{y - 4}" stroke="#333"/>\n</svg>\n'
    )
