"""How hard to fuzz: briefly and always the same way, unless FUZZ_EXAMPLES asks for that many fresh examples."""

import os

from hypothesis import settings
from hypothesis import strategies as st

_EXAMPLES = os.environ.get("FUZZ_EXAMPLES")

fuzz = settings(max_examples=int(_EXAMPLES or 60), derandomize=not _EXAMPLES, print_blob=True)

any_text = st.text(st.characters(), max_size=12)
"""With control characters and halves of characters."""

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def edits(draw, samples, pieces):
    """A valid text or byte string with a few stretches replaced, since noise alone would fail at the first step."""
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(pieces) + text[start + draw(st.integers(0, 8)) :]
    return text
