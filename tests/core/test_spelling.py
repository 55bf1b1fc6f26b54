from dataclasses import dataclass

from kvkeep.core.spelling import spell


class Alignment:
    def __init__(self, base):
        self.base = base


@dataclass
class Spec:
    alignment: Alignment


def test_objects_are_spelled_by_their_contents_and_sets_in_order():
    facts = {"spec": Spec(Alignment(16)), 1: {"b", "a"}, "inner": {"path": "/here", "size": (1, None)}}
    assert spell(facts, omit={"path"}) == (
        '{"1": ["\\"a\\"", "\\"b\\""], "inner": {"size": [1, null]}, '
        '"spec": ["Spec", {"alignment": ["Alignment", {"base": 16}]}]}'
    )
