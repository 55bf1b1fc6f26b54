import hashlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvkeep import Full, Group, Keys, Layout, State, Window
from tests.support.engine import FULL, HYBRID

TOKENS = list(range(16))


def test_keys_follow_the_documented_derivation():
    def digest(*fields):
        return hashlib.sha256(b"".join(struct.pack("<Q", len(field)) + field for field in fields)).digest()

    layout = Layout((Group(Full(), 2, (8, 8)), Group(Window(5, 1), 2, (4,)), Group(State(), 4, (3,))))
    spelled = b'[["full",2,[8,8]],["window:5:1",2,[4]],["state",4,[3]]]'
    root = digest(b"kvkeep key 1", b"space", spelled, b"salt", b"lora")
    first = hashlib.sha256(root + struct.pack("<II", 7, 8)).digest()
    second = hashlib.sha256(first + struct.pack("<II", 9, 10) + digest(struct.pack("<Q", 1), b"image")).digest()
    keys = Keys(layout, "space", [7, 8, 9, 10, 11], salt="salt", adapter=b"lora", media={3: b"image"})
    assert keys.pages(0, range(2)) == [first, second]
    assert keys.pages(2, range(1)) == [second]


@given(st.lists(st.lists(st.integers(0, 2**32 - 1), max_size=9), max_size=6))
def test_hashing_in_steps_gives_the_same_keys(steps):
    keys = Keys(HYBRID, "model")
    for step in steps:
        keys.extend(step)
    whole = [token for step in steps for token in step]
    assert (len(keys), keys.chain) == (len(whole), Keys(HYBRID, "model", whole).chain)


@pytest.mark.parametrize(
    "other",
    [
        Keys(FULL, "other", TOKENS),
        Keys(FULL, "model", TOKENS, salt="a"),
        Keys(FULL, "model", TOKENS, adapter="a"),
        Keys(FULL, "mode", TOKENS, salt="l"),
        Keys(FULL, "model", [1, *TOKENS[1:]]),
        Keys(Layout((Group(Full(), 4, (64, 32, 64)),)), "model", TOKENS),
    ],
)
def test_anything_that_decides_the_bytes_changes_every_key(other):
    assert set(other.chain).isdisjoint(Keys(FULL, "model", TOKENS).chain)


def test_another_image_shares_the_keys_before_it_only():
    cat, dog = (Keys(FULL, "model", TOKENS, media={9: image}).chain for image in (b"cat", b"dog"))
    assert [a == b for a, b in zip(cat, dog, strict=True)] == [True, True, False, False]


def test_a_fork_grows_on_its_own():
    keys = Keys(FULL, "model", TOKENS[:6])
    keys.fork().extend([0, 0, 0])
    keys.extend(TOKENS[6:])
    assert keys.chain == Keys(FULL, "model", TOKENS).chain


@pytest.mark.parametrize("tokens", [[-1], [2**32], [1.5], [[1, 2]], ["a"]])
def test_tokens_that_would_wrap_or_round_are_refused(tokens):
    with pytest.raises(ValueError, match="integers"):
        Keys(FULL, "model", tokens)


def test_media_can_be_added_until_its_key_is_made_and_a_fork_keeps_its_own():
    layout = Layout((Group(Full(), 4, (1,)),))
    keys = Keys(layout, "model", range(6))
    fork = keys.fork()
    keys.add_media(5, b"image")
    for each in (keys, fork):
        each.extend([6, 7])
    assert keys.chain == Keys(layout, "model", range(8), media={5: b"image"}).chain
    assert fork.chain == Keys(layout, "model", range(8)).chain != keys.chain
    with pytest.raises(ValueError, match="has its key already"):
        keys.add_media(7, b"late")
