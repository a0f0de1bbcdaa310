"""Draws the README's chart from the output of `normkiln bench --json`: chart.py BENCH.json CHART.svg"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"forward": "#c8551b", "backward": "#2b5f8e"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("chart", type=Path)
    parser.add_argument("--dtype", default="f32")
    args = parser.parse_args()

    report = json.loads(args.report.read_bytes())
    results = [
        r for r in report["results"] if r["dtype"] == args.dtype and r["rows"] > 1 and "onednn_microseconds" in r
    ]
    if not results:
        parser.error(f"{args.report} has no {args.dtype} result with a time for oneDNN")
    shapes = list(dict.fromkeys((r["rows"], r["width"]) for r in results))

    plt.rcParams.update({"svg.hashsalt": "normkiln", "svg.fonttype": "none", "text.parse_math": False, "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    for shift, (name, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        chosen = [r for r in results if r["pass"] == name]
        places = [shapes.index((r["rows"], r["width"])) + shift for r in chosen]
        bars = axes.bar(places, [r["speedup_over_onednn"] for r in chosen], 0.38, color=colour, label=name)
        axes.bar_label(bars, fmt="%.1f", padding=1)
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label=f"oneDNN {report['onednn']}")
    axes.set_xticks(range(len(shapes)), [f"{rows}×{width}" for rows, width in shapes])
    axes.set_xlabel("rows × width")
    axes.set_ylabel("times as fast as oneDNN")
    axes.set_title(f"{args.dtype}, {report['target']}, threads: {report['threads']}, {report['cpu']}", loc="left")
    axes.margins(y=0.22)
    axes.legend(ncols=3, frameon=False, loc="upper left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
