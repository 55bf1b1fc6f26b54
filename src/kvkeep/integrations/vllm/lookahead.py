"""Keys for a drafter such as EAGLE or MTP, whose KV for a token depends on the tokens that follow it."""

from collections.abc import Mapping, Sequence

from kvkeep.core.keys import Keys


def extend_keys(keys: Keys, tokens: Sequence[int], media: Mapping[int, bytes], length: int, lookahead: int) -> None:
    """Extend `keys` toward `length` tokens. Each key waits for the `lookahead` tokens after it, and covers them."""
    if lookahead:
        step = keys.layout.key_tokens
        length = min(length, max(len(tokens) - lookahead, 0) // step * step + step - 1)
        for end in range((len(keys.chain) + 1) * step, length + 1, step):
            ahead = [(int(tokens[at]), media.get(at)) for at in range(end, end + lookahead)]
            keys.add_media(end - 1, repr(ahead).encode())
    keys.extend(tokens[len(keys) : length])
