"""The shapes of pages to measure with: 16 tokens each, and a segment for the keys and the values of every layer."""

from kvkeep.core.layout import Group, Layout
from kvkeep.core.retention import Full

_PAGE_TOKENS = 16


def _layout(*, layers: int, heads: int, width: int, item_bytes: int) -> Layout:
    return Layout((Group(Full(), _PAGE_TOKENS, (_PAGE_TOKENS * heads * width * item_bytes,) * 2 * layers),))


DEFAULT_GEOMETRY = "llama-3.1-8b"
GEOMETRIES = {
    "smollm2-135m": _layout(layers=30, heads=3, width=64, item_bytes=4),
    DEFAULT_GEOMETRY: _layout(layers=32, heads=8, width=128, item_bytes=2),
    "4k-fragments": _layout(layers=80, heads=1, width=128, item_bytes=2),  # One of eight ranks of a 70B model.
}
