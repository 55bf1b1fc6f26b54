"""A store that starts cold beside another namespace of its model says why, in one line."""

import pytest

from kvkeep import Store
from kvkeep.tiers.sealed.key import write_key
from tests.support.engine import FULL, LARGE, Engine, sequence

FIELDS = {"KV dtype": "bfloat16", "config": {"rope": {"theta": 10000}, "path": "/a"}}


@pytest.fixture
def start(disk, caplog):
    def run(namespace, fields, *, model="org/big", layout=FULL, serves=True, **settings):
        caplog.clear()
        with Store(disk=disk, timeout=30, **settings) as store:
            if fields is not None:
                store.describe(layout, namespace, model, fields, {"path"})
            if serves:
                Engine(layout).save(store, sequence(9), namespace=namespace, model=model)
        return caplog.messages

    assert run("first", FIELDS) == []
    return run


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"KV dtype": "fp8"}, "KV dtype was bfloat16, is fp8"),
        ({"config": {"rope": {"theta": 5e5}, "path": "/b"}}, "config.rope.theta was 10000, is 500000.0"),
        ({"draft": "a\n\x1b[2J"}, r"draft was not set, is a\n\x1b[2J"),
        (
            dict.fromkeys("abcdef", 1),
            "".join(f"{name} was not set, is 1; " for name in "abcd") + "and 2 more, which `kvkeep status` lists",
        ),
    ],
)
def test_it_names_what_has_changed_until_it_has_served(start, change, line):
    assert start("second", FIELDS | change, serves=False) == [f"org/big starts cold: {line}."]
    assert start("second", FIELDS | change) == [f"org/big starts cold: {line}."]
    assert start("second", FIELDS | change) == start("first", FIELDS) == []


def test_it_is_compared_with_the_most_similar_namespace_of_its_own_model(start):
    assert start("other", {"KV dtype": "fp8"}, model="org/small") == []
    start("far", {"KV dtype": "fp4"})
    assert start("second", FIELDS | {"KV dtype": "fp8"}) == ["org/big starts cold: KV dtype was bfloat16, is fp8."]


def test_a_new_key_is_a_cause(start, tmp_path):
    key = write_key(tmp_path / "key")
    assert start("first", FIELDS, key_file=tmp_path / "key") == [f"org/big starts cold: key was not set, is {key.id}."]


def test_a_store_that_is_told_no_fields_compares_its_pages(start):
    assert start("own", None, model="mine") == []
    assert start("own", None, model="mine", layout=LARGE) == ["mine starts cold: page bytes was 160, is 65536."]


@pytest.mark.parametrize("text", [b"", b"\xff", b"[]", b'{"model": "org/big", "fields": 1}', b"[" * 100_000])
def test_a_damaged_description_is_ignored_and_replaced(start, disk, text):
    (path,) = (disk / "kvkeep-namespaces").iterdir()
    path.write_bytes(text)
    assert start("first", FIELDS) == []
    assert start("second", FIELDS | {"KV dtype": "fp8"}) == ["org/big starts cold: KV dtype was bfloat16, is fp8."]
