"""How much memory an engine's pages and workspace get."""

import torch

from kvkeep.core.layout import Layout
from kvkeep.core.retention import State
from kvkeep.paged.claims import peak_pages
from kvkeep.paged.geometry import Geometry
from kvkeep.paged.torch_arena import free_memory


def auto_size(layout: Layout, device: torch.device, batch: int, context: int, step: int) -> int:
    """The default `device_size`: a full batch at the longest context, capped at a share of the free memory."""
    geometry = Geometry.plan(layout, 0)
    full = geometry.slabs_for([batch * pages for pages in peak_pages(layout, context, step)]) * geometry.slab_bytes
    return min(full, free_memory(device) // (4 if device.type == "cpu" else 2))


def workspace_tokens(geometry: Geometry, batch: int, context: int, step: int, attended: int | None) -> list[int]:
    """By attention group, the tokens that one pass may attend to.

    That is never the new tokens alone: one new token after a reused prefix attends to all of it (guarantee 6).
    """
    tokens = []
    for index, group in enumerate(geometry.layout.groups):
        if not isinstance(group.retention, State):
            longest = min(context, group.retention.lookback + step)
            held = geometry.page_count(index) * group.page_tokens
            tokens.append(min(batch * longest, held if attended is None else attended))
    return tokens
