import pytest

from greenroom.engine.pacing import LEAST_PREFILL, TARGET_SECONDS, Pacer


@pytest.mark.parametrize(
    ("per_token", "expected"), [(1e-5, 2048), (1 / 1024, 1024 * TARGET_SECONDS), (1, LEAST_PREFILL)]
)
def test_the_budget_follows_the_measured_speed(per_token, expected):
    pacer = Pacer(2048)
    for _ in range(3):
        pacer.observe(pacer.budget(0), pacer.budget(0) * per_token)
    assert pacer.budget(0) == expected


def test_small_steps_do_not_shrink_the_budget():
    pacer = Pacer(2048)
    pacer.observe(256, 0.125)
    pacer.observe(1, 0.02)
    assert pacer.budget(1) == 1024
