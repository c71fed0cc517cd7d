"""A team's choice of threads, on a simulated machine that shares its cores equally among all who want one."""

import pytest

from tokenloom_kernels.cpu.crowding import WINDOW_SECONDS, Crowding


def watch(crowding, cores, busy, start, seconds):
    """The number of threads at work in each window."""
    counts = []
    for window in range(int(seconds / WINDOW_SECONDS)):
        counts.append(ours := crowding.working)
        missing = ours * max(1 - cores / (ours + busy), 0)
        crowding.observe(start + window * WINDOW_SECONDS, WINDOW_SECONDS, missing * WINDOW_SECONDS)
    return counts


@pytest.mark.parametrize(
    ("cores", "busy", "best"), [(2, 0, 2), (2, 1, 1), (2, 2, 1), (16, 4, 12), (16, 8, 8), (16, 64, 1)]
)
def test_it_settles_on_the_free_cores_and_takes_the_others_back(cores, busy, best):
    crowding = Crowding(cores)
    settled = watch(crowding, cores, busy, 0, 20)[25:]
    assert sum(count <= best for count in settled) > 0.9 * len(settled)
    assert sum(settled) >= 0.75 * best * len(settled)
    assert watch(crowding, cores, 0, 20, 2)[-1] == cores


def test_one_short_disturbance_costs_only_a_moment():
    crowding = Crowding(2)
    watch(crowding, 2, 2, 0, WINDOW_SECONDS)
    assert watch(crowding, 2, 0, WINDOW_SECONDS, 1).count(1) <= 3
