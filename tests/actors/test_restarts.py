from greenroom.actors.restarts import RestartPolicy

NONE = frozenset()


def test_failures_in_a_row_back_off_and_then_give_up():
    policy = RestartPolicy(4)
    assert [policy.delay_after(None, True, NONE) for _ in range(5)] == [0, 0.25, 0.5, 1, None]


def test_kills_from_outside_and_rare_crashes_never_add_up():
    policy = RestartPolicy(2)
    for ready_seconds, crashed in [(1, False), (None, False), (100, True), (100, True)] * 5:
        assert policy.delay_after(ready_seconds, crashed, NONE) is not None


def test_kills_from_outside_during_starts_never_add_up():
    policy = RestartPolicy(2)
    assert [policy.delay_after(None, False, NONE) for _ in range(20)] == [0] * 20


def test_deaths_that_a_request_caused_are_forgiven():
    policy = RestartPolicy(1)
    for culprit in range(5):
        assert policy.delay_after(1, True, frozenset({culprit, 99})) == 0
        policy.forgive(culprit)
    assert [policy.delay_after(1, True, frozenset({7})) for _ in range(2)] == [0, None]
