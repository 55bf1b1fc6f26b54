"""Draw docs/performance.png from the figures in `results/`."""

import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

from kvkeep.bench.geometries import GEOMETRIES

RESULTS = Path(__file__).parent / "results"
PICTURE = Path(__file__).parents[1] / "docs/performance.png"

HOPS = {
    "device_to_ram": "Device to RAM",
    "ram_to_device": "RAM to device",
    "disk_write": "Disk write",
    "disk_read": "Disk read",
    "disk_to_device": "Disk to device",
}
TIERS = {"ram": "From RAM", "disk": "From disk", "valkey": "From Valkey"}
SYSTEMS = {"kvkeep": "#1f6fb2", "vLLM": "#e69f00", "LMCache": "#8c8c8c"}
RIVALS = {"vLLM": "0.36", "LMCache": "0.33"}
"""With the version of vLLM on which each runs."""
SHADES = ("#a6cbe8", "#1f6fb2", "#0b3354")
HEIGHT = 0.26


def bar(axes, row, middle, rounds, colour, label, unit):
    """A median, with a line from the least to the most."""
    axes.barh(row, middle, HEIGHT * 0.92, color=colour, label=label)
    axes.plot([min(rounds), max(rounds)], [row, row], color="#444444", linewidth=0.8)
    axes.annotate(f"{middle:.0f}{unit}", (max(rounds), row), (4, 0), textcoords="offset points", va="center", size=8)


def finish(axes, rows, title, unit):
    axes.set_yticks(range(len(rows)), rows.values())
    axes.set_title(title, loc="left", size=11)
    axes.set_xlabel(unit)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    axes.legend(handles.values(), handles, loc="upper center", bbox_to_anchor=(0.45, -0.13), ncols=4, frameon=False)


def draw_hops(axes):
    for place, (geometry, shade) in enumerate(zip(GEOMETRIES, SHADES, strict=True)):
        hops = {hop["name"]: hop for hop in json.loads((RESULTS / f"{geometry}.json").read_text())["results"]}
        for row, hop in enumerate(map(hops.get, HOPS)):
            shares = [100 * rate / hop["limit_gb_s"] for rate in hop["rounds_gb_s"]]
            bar(axes, row + (place - 1) * HEIGHT, 100 * hop["share"], shares, shade, geometry, "%")
            if not place:
                axes.plot([100 * hop["target"]] * 2, [row - 0.45, row + 0.45], color="#d62728", label="target")
    finish(axes, HOPS, "Each hop, on a CPU (longer is better)", "% of the limit measured in the same run")


def draw_rivals(axes):
    rows = {}
    for rival, version in RIVALS.items():
        results = json.loads((RESULTS / f"{rival}.json").read_text())
        for tier, times in results["hit_ms"].items():
            for name, place in ("kvkeep", -0.5), (rival, 0.5):
                at = len(rows) + place * HEIGHT
                bar(axes, at, statistics.median(times[name]), times[name], SYSTEMS[name], name, " ms")
            rows[rival, tier] = f"{TIERS[tier]}, {version}"
    size = f"{results['hit_tokens']:,} tokens, {results['hit_bytes'] / 1e6:.0f} MB"
    finish(axes, rows, "Hit to KV in place, under vLLM (shorter is better)", f"Milliseconds for {size}")


def main():
    figure, (left, right) = plt.subplots(1, 2, figsize=(11.5, 4.8), layout="constrained")
    draw_hops(left)
    draw_rivals(right)
    figure.savefig(PICTURE, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
