"""Draws the charts of docs/performance.md from the output of `normkiln bench --json`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

Report = dict[str, Any]
COLOURS = {"forward": "#c8551b", "backward": "#2b5f8e"}


def machine_of(report: Report) -> str:
    return f"{report['cpu']}; {report['target']}; threads: {report['threads']}"


def panels(reports: list[Report]) -> list[tuple[str, list[Report]]]:
    """The results that oneDNN has a time for, of each report and dtype."""
    found = []
    for report in reports:
        results = [r for r in report["results"] if r["rows"] > 1 and "onednn_microseconds" in r]
        for dtype in dict.fromkeys(r["dtype"] for r in results):
            found.append((dtype, [r for r in results if r["dtype"] == dtype]))
    return found


def draw_suite(figure: Figure, reports: list[Report]) -> None:
    found = panels(reports)
    figure.set_size_inches(9, 0.6 + 2 * len(found))
    for axes, (dtype, results) in zip(figure.subplots(len(found), squeeze=False).flat, found, strict=True):
        shapes = list(dict.fromkeys((r["rows"], r["width"]) for r in results))
        for shift, (name, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
            chosen = [r for r in results if r["pass"] == name]
            places = [shapes.index((r["rows"], r["width"])) + shift for r in chosen]
            bars = axes.bar(places, [r["speedup_over_onednn"] for r in chosen], 0.38, color=colour, label=name)
            axes.bar_label(bars, fmt="%.1f", padding=1)
        looped = [r for r in results if "loop_microseconds" in r]
        places = [shapes.index((r["rows"], r["width"])) - 0.2 for r in looped]
        speeds = [r["onednn_microseconds"] / r["loop_microseconds"] for r in looped]
        axes.scatter(places, speeds, marker="_", s=500, color="black", zorder=3, label="plain loop")
        axes.axhline(1, color="black", linewidth=1, linestyle="--", label=f"oneDNN {reports[0]['onednn']}")
        axes.set_xticks(range(len(shapes)), [f"{rows}×{width}" for rows, width in shapes])
        axes.set_ylabel(f"{dtype}: times as fast")
        axes.margins(y=0.3)
    figure.axes[0].legend(ncols=4, frameon=False, loc="upper left")
    figure.axes[-1].set_xlabel("rows × width")


def draw_sweep(figure: Figure, reports: list[Report]) -> None:
    found = panels(reports)
    figure.set_size_inches(9, 0.6 + 2.4 * len(found))
    for axes, (dtype, results) in zip(figure.subplots(len(found), squeeze=False).flat, found, strict=True):
        for name, colour in COLOURS.items():
            chosen = sorted((r for r in results if r["pass"] == name), key=lambda r: r["width"])
            for key, style, label in (("microseconds", ".-", name), ("onednn_microseconds", ":", f"oneDNN {name}")):
                times = [1e3 * r[key] / (r["rows"] * r["width"]) for r in chosen]
                axes.plot([r["width"] for r in chosen], times, style, color=colour, label=label)
        elements = max(r["rows"] * r["width"] for r in results)
        axes.set_title(f"{dtype}, {elements / 1e6:.1f} million elements", loc="left")
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_ylabel("ns an element")
    figure.axes[0].legend(ncols=2, frameon=False)
    figure.axes[-1].set_xlabel("width")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["suite", "sweep"])
    parser.add_argument("reports", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    reports = [json.loads(path.read_bytes()) for path in args.reports]
    if not panels(reports):
        parser.error("no result has a time for oneDNN")
    plt.rcParams.update({"svg.hashsalt": "normkiln", "svg.fonttype": "none", "text.parse_math": False, "font.size": 9})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    figure = plt.figure(layout="constrained")
    (draw_suite if args.kind == "suite" else draw_sweep)(figure, reports)
    figure.suptitle(machine_of(reports[0]))
    figure.savefig(args.out, metadata={"Date": None} if args.out.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
