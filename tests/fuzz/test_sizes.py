from fractions import Fraction

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kvkeep import SettingsError
from kvkeep.host.sizes import enough, format_size, parse_size
from kvkeep.settings import load_settings
from tests.fuzz.effort import any_text, edits, fuzz, json_values

SAMPLES = ["8GiB", "1.5 g", "512Mi", "1_048_576", "0", ".5TB", "auto"]
UNITS = {"B": 1, "k": 1000, "KiB": 1 << 10, " mb": 10**6, "Gi": 1 << 30, "T": 10**12}


@fuzz
@given(st.sampled_from(["ram", "disk_size", "chunk_tokens", "timeout"]), edits(SAMPLES, any_text) | json_values)
@example("ram", "9" * 1_100_000 + "G")
def test_any_value_is_a_number_or_a_short_refusal(name, value):
    try:
        outcome = getattr(load_settings(**{name: value}), name) or 0
    except SettingsError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert (outcome.startswith(f"{name}: "), len(outcome) < 2000) == (True, True)
    else:
        assert 0 <= outcome < 1 << 60


@fuzz
@given(st.integers(0, 999_999), st.text("0123456789", max_size=40), st.sampled_from(list(UNITS)))
@example(0, "9" * 40, "Gi")
def test_a_size_is_rounded_down_to_a_byte_and_no_further(whole, digits, unit):
    assert parse_size(f"{whole}.{digits}{unit}") == int(Fraction(f"{whole}.{digits}0") * UNITS[unit])


@fuzz
@given(st.integers(0, 1 << 59))
def test_sizes_that_are_printed_can_be_typed(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=1e-3)
    assert parse_size(enough(size)) >= size
