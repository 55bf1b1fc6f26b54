"""Draw hit rate against size."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kvkeep.errors import explaining_extras
from kvkeep.planner.replay import NAMES, OPTIMAL, Outcome

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_TICKS = 8


def new_figure() -> "Figure":
    with explaining_extras():
        from matplotlib.figure import Figure
    return Figure(figsize=(7, 4.4), dpi=150, layout="constrained")


def draw(
    outcomes: Sequence[Outcome], path: str | os.PathLike[str], title: str, block_tokens: int, labels: Mapping[int, str]
) -> None:
    """The file's suffix chooses the format. `labels` names each count of blocks in bytes, or is empty."""
    figure = new_figure()
    axes = figure.subplots()
    for colour, policy in reversed(list(enumerate(NAMES))):
        if points := sorted((each.blocks, 100 * each.hit_rate) for each in outcomes if each.policy == policy):
            style = ("--", "grey") if policy == OPTIMAL else ("-", f"C{colour}")
            axes.plot(*zip(*points, strict=True), marker="o", ms=4, ls=style[0], color=style[1], label=policy)
    sizes = sorted({each.blocks for each in outcomes})
    ticks = sizes[:: -(-len(sizes) // _MAX_TICKS)]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [labels[size] if labels else f"{size:,}" for size in ticks])
    axes.minorticks_off()
    axes.set_xlabel("Cache size" if labels else f"Cache size, in blocks of {block_tokens:,} tokens")
    axes.set_ylabel("Hit rate, % of prompt blocks")
    axes.set_ylim(bottom=0)
    axes.set_title(title.encode(errors="replace").decode(), parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
