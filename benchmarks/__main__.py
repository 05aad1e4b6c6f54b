"""Run benchmarks: all of them, or those named.

scripts/bench chat -s ours-gevent npm
scripts/bench chat --set streams=80 rate=20
"""

import argparse
from functools import partial
from pathlib import Path

from . import browser, chart, features, polling, pushing, race, rows, web

BENCHMARKS = {name: partial(race.run, name) for name in race.WORKLOADS} | {
    "growth": race.growth,
    "near-end": pushing.near_end,
    "writes": pushing.writes,
    "features": features.run,
    "commands": features.commands,
    "saves": features.saves,
    "http": partial(web.streaming, "gevent"),
    "http-gthread": partial(web.streaming, "gthread"),
    "openai": web.through_openai,
    "poll": polling.cost,
    "pollers": polling.delay,
    "hand-over": polling.hand_over,
    "row-poll": rows.poll,
    "row-start": rows.start,
    "row-list": rows.listing,
    "row-page": rows.page,
    "quiet-pollers": browser.quiet_pollers,
    "resumable-fetch": browser.resumable_fetch,
    "element": browser.element,
    "crowd": web.crowd,
    "http-fanout": web.fanout,
}

parser = argparse.ArgumentParser(
    "scripts/bench", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
)
parser.add_argument("names", nargs="*", help=" ".join(BENCHMARKS))
parser.add_argument("-s", "--systems", nargs="+", choices=race.SYSTEMS + race.FLOORS, default=race.SYSTEMS)
parser.add_argument("--formats", nargs="+", choices=web.FORMATS, default=web.FORMATS)
parser.add_argument("--set", nargs="+", default=[], metavar="NAME=N")
parser.add_argument("--laps", type=int, default=3)
parser.add_argument("--chart", type=Path, metavar="SVG", help="needs every workload of the race")
options = parser.parse_args()
options.changes = {name: int(value) for name, value in (pair.split("=") for pair in options.set)}
for name in set(options.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {name!r}")

results = {name: BENCHMARKS[name](options) for name in options.names or BENCHMARKS}
if options.chart:
    options.chart.write_text(chart.svg(results))
