"""A demonstrator's pause is not learned, but a wait for something that is observed is."""

import numpy as np
import pytest
from small_runs import small, train_student

from demoflow.rl_core import Episode, fit
from demoflow.rl_core.data.arrays import as_table

SPEED = 0.1
QUICK = {"updates": 400, "lr": 1e-2, "progress": False, "validation": {"every": 400}}
STUDENTS = {
    "plain": {"algo": "bc", "hidden": [32, 32]},
    "chunked": {"algo": "bc", "hidden": [32, 32], "history": 2, "horizon": 8, "execute": 4},
    "flow": {"algo": "flow-matching", "width": 32, "blocks": 1, "horizon": 4, "batch_size": 64},
}


def demonstrate(generator, wait=0, pause=0, pause_after=0, noise=0.0):
    """Observes a position and a light. Waits for green, and then goes to 0, with one pause."""
    position, seen, velocities = generator.uniform(1, 2), [], []
    for step in range(wait + pause + 25):
        seen.append([position + generator.normal(0, noise), step >= wait])
        still = step < wait or 0 <= step - wait - pause_after < pause
        velocities.append([generator.normal(0, noise / 10) - (not still) * min(SPEED, position)])
        position += velocities[-1][0]
    return Episode(np.array(seen), np.array(velocities), None)


def distances(policy, steps, green):
    """How far each of 30 robots moves."""
    positions = starts = np.linspace(1.05, 1.95, 30)
    policy.reset(None, range(30))
    for _ in range(steps):
        positions = positions + policy.act(np.c_[positions, np.full(30, green)])[:, 0]
    return starts - positions


@pytest.mark.parametrize("noise", [0, 0.005])
@pytest.mark.parametrize("student", STUDENTS)
def test_a_student_starts_although_its_demos_begin_with_a_pause(student, noise):
    generator = np.random.default_rng(0)
    pauses = generator.integers(20, 40, 30)
    episodes = [demonstrate(generator, pause=pause, noise=noise) for pause in pauses]
    with pytest.warns(UserWarning, match=f"Left out {pauses.sum()} of .* pauses"):
        policy = fit(episodes=episodes, **STUDENTS[student], **QUICK)
    assert distances(policy, 8, green=1).min() > 6 * SPEED


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("reaction", [0, 6])
@pytest.mark.parametrize("student", ["plain", "chunked"])
def test_a_wait_for_a_light_is_learned(student, reaction):
    generator = np.random.default_rng(0)
    episodes = [demonstrate(generator, generator.integers(20, 40), reaction) for _ in range(30)]
    policy = fit(episodes=episodes, **STUDENTS[student], **QUICK)
    assert np.abs(distances(policy, 20, green=0)).max() < SPEED
    assert distances(policy, 8, green=1).min() > 6 * SPEED


def test_chunks_do_not_stop_where_the_demos_paused_on_the_way():
    generator = np.random.default_rng(0)
    episodes = [demonstrate(generator, pause=30, pause_after=4) for _ in range(30)]
    with pytest.warns(UserWarning, match="Left out 900 of .* step 4 of episode 0"):
        policy = fit(episodes=episodes, **STUDENTS["chunked"], **QUICK)
    assert distances(policy, 30, green=1).min() > 1


@pytest.mark.parametrize("noise", [0, 0.001, 0.01])
def test_a_pause_is_found_under_the_noise_of_a_velocity_sensor(noise):
    generator, episodes = np.random.default_rng(0), []
    for pause in range(20, 40):
        start, goal = generator.uniform(-1, 1, (2, 3))
        path = np.linspace(start, goal, 31)[[0] * pause + [*range(31)]]
        seen = np.c_[path, np.diff(path, axis=0, prepend=path[:1])]
        episodes.append(Episode(generator.normal(seen, noise), path[1:], None))
    with pytest.warns(UserWarning, match="Left out 590 of"):
        train_student(small("bc", updates=1), as_table(episodes), 0)


@pytest.mark.filterwarnings("error:Left out")
@pytest.mark.parametrize("cue", ["picture", "level", "draw"])
def test_no_step_of_a_wait_for_an_observed_cue_is_left_out(cue):
    generator, episodes = np.random.default_rng(0), []
    for wait in range(20, 30):
        going = np.arange(wait + 10) >= wait
        camera = generator.integers(100, 110, (len(going), 8, 8, 3), np.uint8)
        camera[:, 2, 3, 1] = 255 * going
        draws = generator.uniform(0, 0.8, (len(going), 1))
        draws[wait] = 0.9
        seen = {"picture": camera, "level": np.arange(-wait, 10.0)[:, None], "draw": draws}[cue]
        both = {"cue": seen, "position": np.r_[0.0, going.cumsum()[:-1]][:, None]}
        episodes.append(Episode(both, 0.5 * going[:, None], None))
    train_student(small("bc", horizon=4, updates=1), as_table(episodes), 0)


@pytest.mark.filterwarnings("error:Left out")
@pytest.mark.parametrize("amounts", [False, True])
def test_operators_who_mostly_wait_are_cloned_as_waiting(amounts):
    generator, episodes = np.random.default_rng(0), []
    for acts in generator.random((100, 30)) < 0.15:
        actions = (acts * generator.uniform(1, 2, 30))[:, None] if amounts else acts.astype(int)
        episodes.append(Episode(np.r_[0.0, acts.cumsum()][:, None], actions, None))
    assert fit("bc", episodes, hidden=[32], **QUICK).act([[0.0]]).item() == pytest.approx(
        0, abs=0.1
    )


@pytest.mark.filterwarnings("error:Left out")
def test_a_wait_that_is_paid_for_is_kept():
    generator = np.random.default_rng(0)
    episodes = [demonstrate(generator, pause=pause) for pause in range(20, 40)]
    paid = [Episode(e.observations, e.actions, np.ones(len(e))) for e in episodes]
    train_student(small("bc", updates=1), as_table(paid), 0)


@pytest.mark.parametrize("flaw", ["ticks", "timestamp", "episode's time", "step limit"])
def test_a_pause_is_found_in_a_log_with(flaw):
    generator, episodes, pauses = np.random.default_rng(0), [], range(5, 65, 2)
    for pause in pauses:
        start = generator.uniform(-0.1, 0.1, 2)
        path = np.linspace(start, start + 0.3, 11)[[0] * (pause - 1) + [*range(11)]]
        seen, commands = np.r_[path[:1], path[:-1]], path
        if flaw == "ticks":
            seen, commands = (x + 0.0015 * generator.integers(-1, 2, x.shape) for x in (seen, path))
        if "time" in flaw:
            seen = np.c_[seen, np.arange(len(seen)) / 30 + 3 * pause * (flaw == "timestamp")]
        cuts = range(20, pause, 20) if flaw == "step limit" else []
        for part in np.split(np.arange(len(seen)), cuts):
            episodes.append(Episode(seen[part], commands[part], None, "truncated"))
    with pytest.warns(UserWarning, match=f"Left out {sum(pauses):,} of"):
        train_student(small("bc", updates=1), as_table(episodes), 0)
