"""A setting that can have no effect is refused, and an override changes only what it names."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from projects import call

from demoflow.artifacts import DatasetWriter
from demoflow.flows.plan.graph import load_graph
from demoflow.flows.settings.experiment import load_experiment
from demoflow.rl_core import Episode

CARTPOLE, PENDULUM = 'env.id = "CartPole-v1"\n', 'env.id = "Pendulum-v1"\n'
LOGS, BC = 'demos.source = "demos.zarr"\n', "students.bc.updates = 2\n"
DQN = CARTPOLE + 'expert.algo = "dqn"\n'
FUNCTION = CARTPOLE + 'expert.source = "teacher.py:act"\n'
GOALS = 'env.id = "BitFlip"\nenv.kwargs.n_bits = 3\nexpert.algo = "dqn"\n'


@pytest.fixture(autouse=True)
def beside_demos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_demos(tmp_path)
    Path("teacher.py").write_text("def act(observation): return 0\nclass Encoder: ...\n")


def write_demos(folder):
    """CartPole's spaces, and no rewards."""
    with DatasetWriter(folder / "demos.zarr", Box(-9, 9, (4,)), Discrete(2)) as writer:
        for rows in np.random.default_rng(0).uniform(-0.1, 0.1, (4, 11, 4)):
            writer.add(Episode(rows, np.arange(10) % 2, None, "truncated"))


def plan(text, *overrides):
    Path("x.toml").write_text(text)
    return call("plan", "x.toml", "--json", *(f"--set={change}" for change in overrides))


def assert_has_no_effect(outcome, key):
    assert outcome.status == 2 and outcome.stderr.count("\n") == 1, outcome.stderr
    assert f"{key}: this has no effect, as " in outcome.stderr and "Remove it" in outcome.stderr


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        (CARTPOLE + 'expert.algo = "ppo"\n', 'demos.source = "demos.zarr"'),
        (CARTPOLE + "expert.seed = 1\ndemos.seed = 1\n", "seeds = [0, 1]"),
        (CARTPOLE + "schedule.interval = 60\n", 'schedule.timezone = "Asia/Tokyo"'),
        (CARTPOLE, "expert.channels = [8, 8, 8]"),
        (CARTPOLE, "expert.start_steps = 2048"),
        (CARTPOLE, "expert.validation.margin = 1"),
        (DQN + "expert.episodes_per_round = 2\n", "expert.steps_per_round = 8"),
        (DQN + "expert.epsilon_end = 1\n", "expert.epsilon_decay_steps = 10"),
        (GOALS + "expert.her = true\n", "expert.n_step = 5"),
        (FUNCTION, "expert.max_steps = 10"),
        (FUNCTION, "expert.validation.every = 10"),
        (FUNCTION, "demos.sample = true"),
        (FUNCTION, "demos.mix = [{ temperature = 0.1 }]"),
        (CARTPOLE, "demos.mix = [{ share = 2 }]"),
        (CARTPOLE + "demos.mix = [{ sample = false }]\n", "demos.sample = true"),
        (CARTPOLE + "demos.replay = true\n", "demos.seed = 3"),
        (CARTPOLE, 'demos.where_from = "Ask us."'),
        (CARTPOLE, "demos.options.steps = 5"),
        (CARTPOLE + "demos.episodes = 5\n", "demos.steps = 5"),
        (LOGS + BC, "demos.episodes = 5"),
        (LOGS + BC + "datasets.more.source = 'demos.zarr'\n", 'datasets.more.policy = "bc"'),
        (LOGS + BC, "demos.steps = 5"),
        (LOGS + BC, "demos.num_envs = 2"),
        (LOGS + BC, "demos.seed = 2"),
        (LOGS + BC, "evaluation.episodes = 5"),
        (LOGS + BC, 'evaluation.score = "success"'),
        (LOGS + BC, "promotion.episodes = 5"),
        (LOGS + BC + "estimate.enabled = false\n", "estimate.members = 3"),
        (LOGS + BC + "estimate.enabled = false\n", "promotion = {}"),
        (LOGS, "estimate = { members = 3 }"),
        (LOGS + CARTPOLE, "promotion = {}"),
        (CARTPOLE + BC, "estimate = {}"),
        (CARTPOLE + BC, "promotion.on_estimates = true"),
        (CARTPOLE + "expert.hidden = []\n", 'expert.activation = "relu"'),
        (CARTPOLE + "students.bc.hidden = []\n", 'students.bc.activation = "tanh"'),
        (CARTPOLE + BC, "students.bc.validation.every = 3"),
        (CARTPOLE, "students.bc.shift = 4"),
        (CARTPOLE, 'students.dt.pooling = "spatial-softmax"'),
        (CARTPOLE, 'students.bc.loss = "mse"'),
        (CARTPOLE, "students.iql.squash = true"),
        (CARTPOLE, "students.cql.actor_lr = 0.1"),
        (CARTPOLE, "students.bc.temperature = 0.1"),
        (CARTPOLE, "students.dt.tie_weight = 0.1"),
        (CARTPOLE + "students.dt.updates = 50\n", 'students.dt.schedule = "constant"'),
        (CARTPOLE, "students.bc.differences = true"),
        (CARTPOLE, 'students.bc.labels = "intended"'),
        (CARTPOLE, 'students.bc.rendezvous = "node0:29500"'),
        (CARTPOLE, 'students.iql.unknown_endings = "truncated"'),
        (CARTPOLE + "students.iql.beta = 0\n", "students.iql.max_weight = 5"),
        (CARTPOLE + "students.dt.best_return = false\n", "students.dt.expectile = 0.9"),
        (CARTPOLE, "students.bc.validation.max_episode_steps = 5"),
        (CARTPOLE + "students.bc.validation.fraction = 0\n", "students.bc.validation.every = 5"),
        (
            CARTPOLE + "students.bc.validation.episodes = 5\n",
            "students.bc.validation.target_return = 5",
        ),
        (
            CARTPOLE + 'students.bc.encoder = "teacher.py:Encoder"\nstudents.bc.history = 2\n',
            "students.bc.differences = true",
        ),
        (PENDULUM, "students.bc.sample = true"),
        (PENDULUM, "students.cql.squash = false"),
        (PENDULUM, 'students.td3bc.loss = "mse"'),
        (PENDULUM + "students.td3bc.target_noise = 0\n", "students.td3bc.noise_clip = 1"),
    ],
    ids=lambda text: text.splitlines()[-1],
)
def test_a_setting_with_no_effect_is_refused(file, setting):
    assert plan(file).status == 0
    key = setting.partition(" =")[0]
    assert_has_no_effect(plan(file + setting), key)
    if key != "demos.source":  # as an override, it takes the expert's place
        assert_has_no_effect(plan(file, setting), key)


@pytest.mark.parametrize(
    "setting",
    [
        "estimate = { members = 3 }",
        "promotion = {}",
        "students.bc.shift = 4",
        'students.bc.loss = "mse"',
        'students.bc.labels = "intended"',
    ],
)
def test_what_only_the_data_shows_is_refused_before_any_student_trains(project, setting):
    write_demos(project.folder)
    project.write("tiny.toml", LOGS + BC + setting)
    outcome = project.call("run", "tiny.toml", "--json")
    assert outcome.status == 2
    assert f"{setting.partition(' =')[0]}: this has no effect" in outcome.stderr
    assert not list(project.workspace.glob("**/student/*/manifest.json"))


def test_other_demos_may_switch_the_files_settings_off():
    file = CARTPOLE + 'demos.mix = [{ noise = 0.1 }]\nstudents.bc.labels = "intended"'
    Path("x.toml").write_text(file)
    graph = load_graph("x.toml", ["demos.source=demos.zarr"])
    graph.check_datasets({"demos": Path("demos.zarr")})


def test_starts_that_do_not_fit_are_refused():
    outcome = plan(CARTPOLE + "expert = { starts = 2, start_steps = 40_000 }")
    assert_has_no_effect(outcome, "expert.starts")


@pytest.mark.parametrize("key", ["warmup_steps", "batch_size"])
def test_a_warm_up_that_takes_the_whole_budget_is_refused(key):
    file = DQN + "expert.max_steps = 2500"
    assert plan(file, f"expert.{key}=2000").status == 0
    outcome = plan(file, f"expert.{key}=2500")
    assert outcome.status == 2 and f"expert.{key}: updates begin after 2,500" in outcome.stderr


@pytest.mark.parametrize(("her", "strategy"), [(True, "future"), ("final", "final")])
def test_an_override_reaches_into_a_table_that_is_written_short(her, strategy):
    file = {"env": "BitFlip", "expert": {"algo": "dqn", "her": her}}
    changed = load_experiment(file, ["expert.her.fraction=0.5", "env.kwargs.n_bits=3"])
    assert dict(changed.expert.her) == {"strategy": strategy, "fraction": 0.5}
    assert (changed.env.id, changed.env.kwargs) == ("BitFlip", {"n_bits": 3})


def test_a_default_or_what_happens_anyway_is_accepted():
    assert plan(CARTPOLE + 'students.bc = { shift = 0, loss = "l1" }').status == 0
    assert plan(GOALS + "expert.her = true\nexpert.n_step = 1").status == 0


def test_an_override_may_switch_the_files_settings_off():
    file = CARTPOLE + 'students.bc = { labels = "probabilities", temperature = 0.1 }\n'
    off = "students.bc.labels=played"
    assert plan(file, off).status == 0
    assert_has_no_effect(plan(file, off, "students.bc.temperature=2"), "students.bc.temperature")
    unused = CARTPOLE + "students.bc.temperature = 0.1\n"
    assert_has_no_effect(plan(unused, "students.bc.lr=0.1"), "students.bc.temperature")


@pytest.mark.parametrize("command", ["sweep --grid", "tune --param"])
def test_a_search_needs_each_setting_to_have_an_effect_in_some_variant(warm, command):
    name, flag = command.split()
    search = (name, "tiny.toml", "--set=students.dt=null", flag, "students.bc.temperature=0.1,0.5")
    assert_has_no_effect(warm.call(*search), "students.bc.temperature")
    labels = (flag, "students.bc.labels=played,probabilities", *["--trials=2"] * (name == "tune"))
    assert (outcome := warm.call(*search, *labels)).status == 0, outcome.stderr


@pytest.mark.parametrize("sources", [["[]"], ["null"], ["demos.zarr", "null"]])
def test_no_source_leaves_the_experiment_as_it_is(sources):
    changed = load_experiment("pendulum", [f"demos.source={source}" for source in sources])
    assert changed.model_dump() == load_experiment("pendulum").model_dump()


@pytest.mark.parametrize(
    "need",
    ["expert.max_steps=5000", "students.dagger.rounds=2", 'promotion.policies=["expert"]'],
)
def test_a_source_keeps_the_files_expert_where_one_is_still_needed(need):
    assert load_experiment("pendulum", ["demos.source=demos.zarr"]).expert is None
    for overrides in (["demos.source=demos.zarr", need], [need, "demos.source=demos.zarr"]):
        expert = load_experiment("pendulum", overrides).expert
        assert (expert.algo, expert.target_return) == ("sac", -169)


def test_a_source_drops_the_expert_with_the_student_that_needed_it():
    overrides = ["demos.source=demos.zarr", "students.dagger=null"]
    assert load_experiment("pendulum-dagger", overrides).expert is None


def test_null_gives_a_setting_its_default():
    assert (
        load_experiment("cartpole", ["students.dt.batch_size=null"]).students["dt"].batch_size == 64
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set students.dtt=null", "there is no 'dtt' to unset. Did you mean 'dt'?"),
        ("--set students.dt.widht=null", "there is no 'widht' to unset. Did you mean 'width'?"),
        ("--set seeds=[1] --seeds 2", "Give one of them."),
        ("--set demos.source=demos.zarr --set demos.steps=5", "demos.steps: this has no effect"),
    ],
)
def test_an_override_is_never_dropped(arguments, message):
    outcome = call("plan", "cartpole", *arguments.split())
    assert outcome.status == 2 and message in outcome.stderr


def test_a_missing_source_says_where_it_is_from():
    outcome = plan('demos = { source = "gone.csv", where_from = "Ask the plant." }\n' + BC)
    assert outcome.status == 2 and "gone.csv. Ask the plant." in outcome.stderr
