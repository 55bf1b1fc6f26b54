import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep import Full, Group, Layout, State, Window
from kvkeep.core.hits import absent, hit_limit, longest_hit
from kvkeep.core.retention import Local

sizes = st.integers(1, 20)
retentions = st.sampled_from([Full(), State()]) | st.builds(Window, sizes, st.integers(0, 9)) | st.builds(Local, sizes)
groups = st.builds(Group, retentions, st.sampled_from([1, 2, 3, 4, 8]), st.just((1,)))


def needs(group, length):
    """From the definitions, token by token: the pages that the token at position `length` depends on."""
    match group.retention:
        case Window(size, sinks):
            seen = [token for token in range(length) if token < sinks or length - token < size]
        case Local(size):
            seen = [token for token in range(length) if token // size == length // size]
        case State():
            seen = range(length)[-1:]
        case _:
            seen = range(length)
    return {token // group.page_tokens for token in seen}


@given(groups, st.integers(0, 12))
def test_needed_pages_are_those_that_the_next_token_sees(group, pages):
    length = pages * group.page_tokens
    assert [page for run in group.needed(length) for page in run] == sorted(needs(group, length))


@settings(max_examples=400)
@given(
    st.lists(groups, min_size=1, max_size=3), st.integers(0, 80), st.integers(0, 999), st.sampled_from([0.5, 0.9, 1])
)
def test_the_hit_rule_agrees_with_brute_force(members, tokens, seed, density):
    layout = Layout(members)
    random = np.random.default_rng(seed)
    present = [random.random(len(flags)) < density for flags in absent(layout, tokens)]
    valid = [
        length
        for length in range(tokens)
        if all(
            length % group.page_tokens == 0 and all(flags[page] for page in needs(group, length))
            for group, flags in zip(members, present, strict=True)
        )
    ]
    assert longest_hit(layout, present, hit_limit(layout, tokens)) == max(valid, default=0)


def test_the_minimum_of_each_groups_best_is_not_a_hit():
    layout = Layout((Group(Full(), 1, (1,)), Group(State(), 1, (1,))))
    full, snapshots = np.array([1, 1, 1, 0], bool), np.array([1, 0, 0, 1], bool)
    assert longest_hit(layout, [full, snapshots], 4) == 1


def test_a_negative_length_is_an_error():
    with pytest.raises(ValueError, match="negative"):
        Group(Full(), 4, (1,)).needed(-1)
