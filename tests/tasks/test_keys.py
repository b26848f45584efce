"""What a stage's key does and does not depend on."""

import dataclasses
import gc
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest
from bare_runs import Killed, forecast, unchecked_stages

from demoflow.artifacts.interop import formats
from demoflow.artifacts.policies.description import copy_policy
from demoflow.artifacts.store.files import hash_json
from demoflow.artifacts.store.outputs import Ref
from demoflow.flows.plan.forecast import plan
from demoflow.flows.plan.graph import load_graph
from demoflow.rl_core.algorithms import EXPERTS, STUDENTS
from demoflow.rl_core.usercode.libraries import library_version
from demoflow.rl_core.usercode.references import load_reference
from demoflow.rl_core.usercode.sources import LAYERS, PROJECT, UNKEYED, find_sources
from demoflow.rl_core.usercode.syntax import parse_source

EVALUATIONS = {f"evaluate:{policy}" for policy in ("random", "expert", "bc", "dt")}
LEARNED = {"bc", "dt", "evaluate:bc", "evaluate:dt"}
TRAINED = LEARNED | {"expert", "demos", "evaluate:expert"}


def keys(*changes, seed=0, source="cartpole"):
    """As if every key gave a result of its own."""
    refs = {}
    for stage in unchecked_stages(source, changes, seed).values():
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
        ("expert.subprocesses=2", set()),
        ("students.bc.sample=true", {"evaluate:bc"}),
        ("schedule.interval=60", set()),
        ("students.bc.world_size=2", {"bc", "evaluate:bc"}),
        ("students.bc.precision=bfloat16", {"bc", "evaluate:bc"}),
        ("students.more.algo=bc", set()),
        ("students.bc.lr=1e-3", set()),
        ("students.bc.lr=3e-4", {"bc", "evaluate:bc"}),
        ("students.dt.target_return=100", {"evaluate:dt"}),
        ("students.dt.validation.target_return=100", {"dt", "evaluate:dt"}),
        ("demos.steps=5", {"demos"} | LEARNED),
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


GRAPH = {
    "env": {"id": "CartPole-v1"},
    "datasets": {"own": {"policy": "base"}, "unused": {"steps": 5}},
    "students": {"base": {}, "tuned": {"init": "base", "datasets": {"demos": 0.7, "own": 0.3}}},
}
TUNED = {"tuned", "evaluate:tuned"}


@pytest.mark.parametrize(
    ("change", "rerun"),
    [
        ("students.tuned.datasets={own=3, demos=7}", set()),
        ("students.tuned.datasets={own=7, demos=3}", TUNED),
        ("students.tuned.datasets=['demos', 'own']", TUNED),
        ("students.tuned.init=expert", TUNED),
        ("students.tuned.init=null", TUNED),
        ("datasets.unused.steps=6", {"unused"}),
        ("datasets.own.steps=6", {"own"} | TUNED),
        ("datasets.own.policy=expert", {"own"} | TUNED),
        ("datasets.demos.steps=6", {"demos", "base", "evaluate:base", "own"} | TUNED),
        ("students.base.sample=true", {"evaluate:base", "own"} | TUNED),
    ],
)
def test_a_change_follows_the_graph(change, rerun):
    before, after = keys(source=GRAPH), keys(change, source=GRAPH)
    assert {name for name in before if before[name] != after[name]} == rerun


@pytest.mark.parametrize("name", ["a", "z"])
def test_no_name_is_in_a_key(name):
    renamed = json.loads(json.dumps(GRAPH).replace("own", name).replace("base", f"{name}-parent"))
    assert sorted(keys(source=renamed).values()) == sorted(keys(source=GRAPH).values())


def test_a_policy_is_keyed_by_the_code_of_its_init():
    stages = unchecked_stages(GRAPH, ["students.base.algo=iql", "datasets.unused.policy=tuned"])
    for name in ("tuned", "evaluate:tuned", "unused"):
        assert algorithms_in(stages[name]) == {"bc", "iql"}


def test_a_killed_student_with_an_init_and_two_datasets_resumes_exactly(runner, tmp_path):
    file = tiny(tmp_path, "ppo", ["iql"])
    tuned = "{algo='iql', init='iql', datasets={demos=0.7, own=0.3}, updates=8, batch_size=4}"
    changes = ["datasets.own={policy='iql', steps=9}", f"students.tuned={tuned}"]
    changes += ["students.iql.hidden=[8]", "students.tuned.hidden=[8]"]
    whole = runner.run(file, *changes, workspace=tmp_path / "whole")
    with pytest.raises(Killed, match="tuned"):
        runner.run(
            file, *changes, "checkpoint_seconds=0", at_checkpoint=lambda s: s.name == "tuned"
        )
    assert forecast(file, *changes)["tuned"] == ["resumes from its checkpoint"]
    resumed = runner.run(file, *changes)["tuned"]
    assert resumed.metrics["resumed_from"] and resumed.ref == whole["tuned"].ref
    assert resumed.ref.digest != whole["iql"].ref.digest


def chain_of(**settings):
    return unchecked_stages({"env": {"id": "CartPole-v1"}} | settings)


def test_an_experts_subprocesses_are_for_its_own_stage():
    chain = chain_of(expert={"subprocesses": 2}, students={"bc": {}})
    counts = {name: stage.details["env"]["subprocesses"] for name, stage in chain.items()}
    assert counts.pop("expert") == 2 and set(counts.values()) == {0}


def test_a_sampling_temperature_keys_the_evaluation_alone():
    sampling = {"sample": True}
    plain = chain_of(students={"bc": sampling})
    cool = chain_of(students={"bc": sampling | {"sampling_temperature": 0.1}})
    assert [name for name in plain if plain[name].settings != cool[name].settings] == [
        "evaluate:bc"
    ]


def files_of(algorithm):
    """An algorithm's two modules, as keys name them."""
    references = (algorithm.learner, algorithm.settings)
    return {f"demoflow.rl_core{name.partition(':')[0]}" for name in references if name}


ALGORITHMS = {name: files_of(algorithm) for name, algorithm in (EXPERTS | STUDENTS).items()}


def algorithms_in(stage):
    return {name for name, files in ALGORITHMS.items() if files & set(stage.code)}


@pytest.mark.parametrize("expert", sorted(set(EXPERTS) - {"load"}))
def test_editing_or_adding_one_algorithm_reruns_no_other(expert):
    students = {name: {"algo": name} for name in STUDENTS}
    students["finetune"]["init"] = "bc"
    chain = chain_of(expert={"algo": expert}, students=students)
    experts = {expert, "ppo"} if expert == "offpolicy-ppo" else {expert}  # which it builds on
    expected = {"expert": experts, "demos": experts, "evaluate:expert": experts}
    for name, student in STUDENTS.items():
        own = {name, "bc"} if name == "dagger" else {name}  # whose recurrent policy it trains
        if name == "finetune":  # and those whose networks it can hold
            own |= {"bc", "flow-matching", "dqn", "sac"}
        expected[name] = own | experts if student.config.needs_expert else own
        expected[f"evaluate:{name}"] = own
    found = {name: algorithms_in(stage) for name, stage in chain.items()}
    assert found == expected | {"evaluate:random": set()}
    for name, own in expected.items():
        assert set().union(*map(ALGORITHMS.get, own)) <= set(chain[name].code)
    modules = {module for stage in chain.values() for module in stage.code}
    assert not [m for m in modules if re.search(r"algorithms|interop|tracking|onnx|pyfunc", m)]


TINY = """
env = {{ id = "{env}", max_episode_steps = 3 }}
demos.steps = 12
evaluation.episodes = 1
[expert]
algo = "{expert}"
max_steps = 8
num_envs = 1
validation = {{ episodes = 1, confirm_episodes = 1 }}
"""


FEW = {"updates": 2, "batch_size": 2, "rounds": 1, "labels_per_round": 2, "warmup_steps": 4}
FEW |= {"steps_per_round": 4, "updates_per_round": 1, "epochs": 1}


def few_of(algorithm):
    return "".join(f"{k} = {v}\n" for k, v in FEW.items() if k in algorithm.config.model_fields)


def tiny(folder, expert, students=()):
    """An experiment's file, on an env whose actions the expert takes."""
    env = "CartPole-v1" if EXPERTS[expert].config.discrete else "Pendulum-v1"
    text = TINY.format(env=env, expert=expert) + few_of(EXPERTS[expert])
    text += "".join(f"[students.{name}]\n{few_of(STUDENTS[name])}" for name in students)
    text = text.replace("finetune]\n", 'finetune]\ninit = "bc"\nmax_steps = 9\n')
    (folder / "tiny.toml").write_text(text)
    return folder / "tiny.toml"


@pytest.mark.parametrize("expert", sorted(set(EXPERTS) - {"load"}))
def test_all_of_our_code_that_a_stage_runs_is_in_its_key(runner, tmp_path, monkeypatch, expert):
    teachers = {name: "ppo" if s.config.discrete else "sac" for name, s in STUDENTS.items()}
    monkeypatch.setenv("TRACED", "1")
    outputs = runner.run(tiny(tmp_path, expert, [n for n in teachers if teachers[n] == expert]))
    watching = (f"tasks.watching.{file.stem}" for file in PROJECT.glob("tasks/watching/*.py"))
    unkeyed = {*UNKEYED, *watching, "tasks.workers.process"}
    for name, output in outputs.items():
        files = (Path(file) for file in runner.ran[name] if not file.endswith("__init__.py"))
        paths = (file.relative_to(PROJECT) for file in files if file.is_relative_to(PROJECT))
        ran = {".".join(path.with_suffix("").parts) for path in paths if path.parts[0] in LAYERS}
        keyed = {name.removeprefix("demoflow.") for name in output.manifest["identity"]["code"]}
        assert "rl_core.base.spaces" in ran and ran - keyed - unkeyed == set(), name


def test_an_upgrade_is_told_with_the_way_to_keep_the_expert(runner, tmp_path, monkeypatch):
    file = tiny(tmp_path, "ppo")
    trained = runner.run(file)
    monkeypatch.setattr("demoflow.tasks.stage.library_version", lambda name: "99")

    def warnings(*changes):
        return plan(load_graph(file, changes, None, tmp_path / ".demoflow")).get("warnings", [])

    assert "→ 99" in forecast(file)["expert"][0] and not warnings("expert.gamma=0.5")
    way = re.search(r'(algo = ".*") and (source = ".*")', warnings()[0])
    file.write_text(file.read_text().partition("algo")[0] + "\n".join(way.groups()))
    kept = runner.run(file)
    assert kept["expert"].metrics["env_steps"] == 0
    assert [o.ref.digest for o in kept.values()] == [o.ref.digest for o in trained.values()]


def test_a_key_says_which_learner_its_algorithm_stands_for(monkeypatch):
    before = keys()
    other = dataclasses.replace(STUDENTS["bc"], learner=".students.bc:Other")
    monkeypatch.setitem(STUDENTS, "bc", other)
    assert {name for name, key in keys().items() if key != before[name]} == {"bc", "evaluate:bc"}


def test_a_loaded_expert_is_keyed_by_its_own_kind_and_by_how_it_acts(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "v1" / "policies" / "sac"
    chains = []
    for sample in (False, True):
        copy_policy(stored, tmp_path / str(sample), {"sample": sample})
        chains.append(chain_of(expert={"algo": "load", "source": str(tmp_path / str(sample))}))
    for name in ("expert", "demos", "evaluate:expert"):
        assert algorithms_in(chains[0][name]) - {"load"} == {"sac"}
        assert chains[0][name].key({}) != chains[1][name].key({})


def test_editing_one_reader_reruns_no_others_import():
    modules = (Path(formats.__file__).parent / "readers").glob("[a-z]*.py")
    references = {formats.reader_of(module.stem) for module in modules}
    readers = {f"demoflow.{reference.lstrip('.').partition(':')[0]}" for reference in references}
    for reference in references:
        code = find_sources(["..tasks.stages.imported_demos:compute", reference], Path()).hashes()
        assert readers & set(code) == {f"demoflow.{reference.lstrip('.').partition(':')[0]}"}


OWN_LEARNER = """
from demoflow.rl_core import StudentConfig

class Own:
    class Config(StudentConfig):
        nodes: int = 1
        rendezvous: str = "here"
        world_size: int = 1
        encoder: str = "small"

    update = state_dict = load_state_dict = None
"""


@pytest.mark.parametrize(
    "setting", [{"nodes": 2}, {"rendezvous": "there"}, {"world_size": 2}, {"encoder": "a.py:b"}]
)
def test_a_setting_of_a_users_learner_is_theirs_whatever_its_name(tmp_path, monkeypatch, setting):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_learner.py").write_text(OWN_LEARNER)
    plain, changed = (
        chain_of(expert={}, students={"own": {"algo": "own_learner.py:Own"} | given})["own"]
        for given in ({}, setting)
    )
    assert changed.settings["student"] == plain.settings["student"] | setting
    assert (changed.runtime, changed.references) == (plain.runtime, plain.references)


def test_another_score_keys_only_the_stages_that_go_by_it():
    students = {"bc": {}, "plays": {"validation": {"episodes": 2}}}
    chain = chain_of(expert={}, students=students, evaluation={"score": "success"})
    assert {name for name in chain if "score" in chain[name].settings} == {"expert", "plays"}


@pytest.mark.parametrize(
    "line",
    [
        "from demoflow.rl_core import NetworkPolicy",
        "from demoflow import rl_core",
        "import demoflow.rl_core as core",
    ],
)
def test_what_the_users_code_takes_from_ours_is_in_its_key(tmp_path, line):
    (tmp_path / "mine.py").write_text(line)
    code = find_sources(["mine.py:"], tmp_path).hashes()
    assert "demoflow.rl_core.nets.network_policy" in code
    assert ("demoflow.rl_core.envs.bit_flip" in code) == ("NetworkPolicy" not in line)


SAMPLE = r'''
"""A docstring."""
import os.path as p
from . import a, b

@decorated(1_000, u"é\U0001FAE8", b"\0", 1e3, ..., None)
class A(B, metaclass=M):
    async def f(self, x, /, y: int = 0, *z, k, j=-1, **rest) -> "A":
        try:
            del x[1:, ::2]
        except* (E, F) as error:
            raise G from error
        match y:
            case [1, *_] | {"k": None, **more} | A(x=0) if (n := 2):
                return {**k, 1: [i async for i in y if i]}, lambda: (yield)
        return f"{x!r:>{y}.{j}f} a" "b" f"{{c}}{y = }" f"" f"{f'{x:}'}{x:{y}}"
'''


def test_a_hash_of_code_is_the_same_in_every_python():
    assert parse_source(SAMPLE.encode()).hash == "c4e42e86122c2c27"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("x = 1", "x = 1.0"),
        ("'..#'\nmaze = __doc__", "'.#.'\nmaze = __doc__"),
        ("x = 1", "x = True"),
        ("x = 0", "x = None"),
        ("f(a, [b])", "f([a], b)"),
        ("x[1:]", "x[:1]"),
        ("{**a, b: c}", "{b: a, **c}"),
        ("f'{x}a'", "f'a{x}'"),
        ("f'{x!r}'", "f'{x}'"),
        ("if a:\n b\nc", "if a:\n b\n c"),
        ("from . import a", "from .. import a"),
        ("match a:\n case None: b", "match a:\n case False: b"),
    ],
)
def test_code_that_means_something_else_has_another_hash(one, other):
    assert parse_source(one.encode()).hash != parse_source(other.encode()).hash


@pytest.mark.parametrize("sign", ["simulated-1.dist-info/RECORD", "simulated/fast.abi3.so"])
def test_a_package_installed_on_the_path_is_a_library(tmp_path, monkeypatch, sign):
    """As OpenCV does, this one imports itself again from a folder within."""
    files = {
        "simulated/__init__.py": "import sys\n"
        "assert not hasattr(sys, 'simulating'), 'recursion is detected'\n"
        "sys.simulating = sys.modules.pop('simulated')\n"
        "sys.path.insert(0, __path__[0] + '/inner')\n"
        "import simulated\n"
        "del sys.simulating, sys.path[0]\n",
        "simulated/inner/simulated.py": "Env = 7",
        sign: "simulated/__init__.py,,",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    sources = find_sources(["simulated:Env"], Path())
    assert (sources.libraries, sources.modules) == ({"simulated"}, {})
    assert load_reference("simulated:Env") == 7
    del sys.modules["simulated"]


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


def test_a_library_is_keyed_by_the_version_of_whatever_installed_it():
    assert library_version("yaml") == metadata.version("PyYAML")
    assert library_version("never_installed") == "absent"


def test_threads_can_hash_code_at_once():
    def yield_to_others(*_):  # as a finalizer can, in the middle of a parse
        time.sleep(0.001)

    sources = [b"x = [[%d]]\n" % number * 500 for number in range(8)]
    gc.callbacks.append(yield_to_others)
    try:
        with ThreadPoolExecutor(4) as threads:
            together = list(threads.map(parse_source, sources))
    finally:
        gc.callbacks.remove(yield_to_others)
    parse_source.cache_clear()
    assert together == [parse_source(source) for source in sources]
