"""What a stage's key does and does not depend on."""

import pytest

from demoflow.artifacts.store.files import hash_json
from demoflow.artifacts.store.outputs import Ref
from demoflow.flows.plan.chain import build_chain
from demoflow.flows.settings.experiment import load_experiment
from demoflow.rl_core.usercode.sources import find_sources

EVALUATIONS = {f"evaluate:{policy}" for policy in ("random", "expert", "bc", "dt")}
STUDENTS = {"bc", "dt", "evaluate:bc", "evaluate:dt"}
TRAINED = STUDENTS | {"expert", "demos", "evaluate:expert"}


def keys(*changes, seed=0):
    """As if every key gave a result of its own."""
    refs = {}
    for stage in build_chain(load_experiment("cartpole", changes), seed):
        key = stage.key({role: refs[name] for role, name in stage.inputs.items()})
        refs[stage.name] = Ref(stage.kind, key, hash_json(key))
    return {name: ref.key for name, ref in refs.items()}


@pytest.mark.parametrize(
    ("change", "rerun"),
    [
        ("name=other", set()),
        ("checkpoint_seconds=1", set()),
        ("jobs=2", set()),
        ("env.subprocesses=2", set()),
        ("schedule.interval=60", set()),
        ("students.bc.world_size=2", {"bc", "evaluate:bc"}),
        ("students.bc.precision=bfloat16", {"bc", "evaluate:bc"}),
        ("students.more.algo=bc", set()),
        ("students.bc.lr=1e-3", set()),
        ("students.bc.lr=3e-4", {"bc", "evaluate:bc"}),
        ("students.dt.target_return=100", {"evaluate:dt"}),
        ("students.dt.validation.target_return=100", {"dt", "evaluate:dt"}),
        ("demos.steps=5", {"demos"} | STUDENTS),
        ("evaluation.episodes=5", EVALUATIONS),
        ("expert.gamma=0.5", TRAINED),
        ("threads=2", TRAINED),
        ("env.max_episode_steps=9", TRAINED | EVALUATIONS),
    ],
)
def test_a_change_reruns_what_depends_on_it(change, rerun):
    before, after = keys(), keys(change)
    assert {name for name in before if before[name] != after[name]} == rerun


def test_a_pinned_seed_shares_a_stage_between_seeds():
    first, second = keys("expert.seed=7", seed=0), keys("expert.seed=7", seed=1)
    shared = {name for name in first if first[name] == second[name]}
    assert shared == {"expert", "evaluate:expert", "evaluate:random"}


def test_a_stage_is_keyed_by_its_own_algorithms_code_alone():
    code = {stage.name: stage.code for stage in build_chain(load_experiment("cartpole"), 0)}
    for name, module in [("expert", "experts.ppo"), ("bc", "students.bc"), ("dt", "students.dt")]:
        assert [n for n in ("expert", "bc", "dt") if f"demoflow.rl_core.{module}" in code[n]] == [
            name
        ]
    assert "demoflow.rl_core.nets.optimizer" in code["bc"]


@pytest.mark.parametrize(
    ("helper", "same"),
    [
        ('"""Says."""\n\n# why\ndef pay():\n    """More."""\n    return (1)\n', True),
        ("def pay():\n    return 2\n", False),
    ],
)
def test_code_counts_as_syntax_through_its_imports(tmp_path, helper, same):
    (tmp_path / "env.py").write_text("def make():\n    from helper import pay\n")
    (tmp_path / "helper.py").write_text("def pay():\n    return 1\n")
    before = find_sources(["env.py:make"], tmp_path).hashes()
    (tmp_path / "helper.py").write_text(helper)
    assert (find_sources(["env.py:make"], tmp_path).hashes() == before) == same
