from kvkeep.eviction import Lru


def test_old_requests_go_first_and_tails_before_their_prefix():
    policy = Lru()
    policy.touch(["a1", "a2", "a3"])
    policy.touch(["b1", "b2"])
    policy.touch(["a1"])
    policy.remove("b2")
    assert list(policy.victims()) == ["a3", "a2", "b1", "a1"]


def test_scores_put_a_request_above_the_clock_and_its_tail_lowest():
    assert list(Lru().scores(["a1", "a2", "a3"], clock=10)) == [13, 12, 11]
