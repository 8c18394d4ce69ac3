"""Makes a full run the published one: `python -m benchmarks.publish RESULTS`, or `make bench-docs`.

Keeps the results in benchmarks/results.json, draws the chart, and rewrites whatever stands between
`<!-- bench:NAME -->` and `<!-- /bench -->` in the pages. `sections` has the names.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks import chart
from benchmarks.report import Result, costs_table, figure, figures_table, markdown, number
from benchmarks.rows import SUITES
from benchmarks.runner import ROOT
from benchmarks.sizing import sizing_table

PUBLISHED = ROOT / "benchmarks" / "results.json"
CHART = ROOT / "docs" / "performance.svg"
PAGES = (ROOT / "docs" / "performance.md", ROOT / "README.md")
HEADLINE = (
    "vector learn 256, 8 batches under way",
    "vector add 1",
    "atari learn 512",
    "atari add 1",
    "online turn",
    "long rollouts, 1 a put",
    "short rollouts, 1 a put",
    "cameras 128 raw learn 256",
    "in-process vector learn 256",
    "in-process atari learn 512",
)
_SECTION = re.compile(r"<!-- bench:([\w-]+) -->.*?<!-- /bench -->", re.DOTALL)


def why_unfit(results: Mapping[str, Any]) -> str | None:
    entries = {entry["name"]: entry for entry in results["rows"]}
    for row in (row for rows in SUITES.values() for row in rows):
        entry = entries.get(row.name, {})
        if "ours" not in entry:
            return f"{row.name!r} was not measured"
        if entry.get("against", {}).get("name", "") != row.against_name:
            return f"{row.name!r} was not measured against {row.against_name or 'nothing'}"
    return None


def headline_rows(entries: list[Result]) -> list[Result]:
    by_name = {entry["name"]: entry for entry in entries}
    return [by_name[name] for name in HEADLINE]


def sections(results: Mapping[str, Any]) -> dict[str, str]:
    entries, run = results["rows"], results["run"]
    headline = [
        [
            entry["name"],
            figure(entry["ours"]["median"], "rate"),
            f"{number(entry['ratio'])}x {entry['against']['name']}",
        ]
        for entry in headline_rows(entries)
    ]
    return {
        "machine": f"Measured over loopback on {run['cores']} cores ({run['processor']}), which"
        f" clients and servers share, with Python {run['python']}, in {run['rounds']} rounds."
        f" The load average beforehand was {run['load_at_start']:g}.",
        "headline": markdown(["Benchmark", "Rate", "Ratio"], headline),
        "targets": figures_table([entry for entry in entries if entry["must"]]),
        "others": figures_table([entry for entry in entries if not entry["must"]], targets=False),
        "costs": costs_table(entries),
        "sizing": sizing_table({entry["name"]: entry for entry in entries}),
    }


def render(results: Mapping[str, Any]) -> dict[Path, str]:
    """The text that each generated file should have."""
    texts = sections(results)

    def fill(match: re.Match[str]) -> str:
        return f"<!-- bench:{match[1]} -->\n\n{texts[match[1]]}\n\n<!-- /bench -->"

    return {
        PUBLISHED: json.dumps(results, indent=1) + "\n",
        CHART: chart.draw(headline_rows(results["rows"])),
        **{page: _SECTION.sub(fill, page.read_text(encoding="utf-8")) for page in PAGES},
    }


def main(path: Path) -> None:
    if not path.exists():
        sys.exit(f"there is no {path}: run `make bench` first")
    results = json.loads(path.read_text())
    if reason := why_unfit(results):
        sys.exit(f"only a full run of `make bench` can be published, and {reason}")
    for file, text in render(results).items():
        file.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
