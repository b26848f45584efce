"""Each setting changes a result, or is refused. The keys come from the config classes.

Experiments go through the real checks, chain and stages, in this process and at tiny budgets.
"""

import contextlib
import functools
import importlib
import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from gymnasium.spaces import Box

from demoflow.artifacts import DatasetWriter
from demoflow.artifacts.store.journal import Journal, JournalReader
from demoflow.artifacts.store.outputs import Slot
from demoflow.flows.plan.graph import load_graph
from demoflow.flows.settings.experiment import Experiment
from demoflow.flows.settings.task_tables import TaskConfig
from demoflow.rl_core import Episode, InputError
from demoflow.rl_core.algorithms import EXPERTS, STUDENTS
from demoflow.rl_core.base.errors import DemoflowError
from demoflow.rl_core.base.parsing import nested_models
from demoflow.rl_core.training.randomness import torch_threads
from demoflow.rl_core.usercode.memo import memoized_lookups
from demoflow.tasks.cache import commit_output
from demoflow.tasks.workers.job import Job, Result

TESTS = Path(__file__).parents[2]
CODE = '''
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Probe(gym.Env):
    """Pays for an action near the first number that it shows."""

    def __init__(
        self, discrete=False, image=False, depth=False, pay=3.0, side=8, goal=None, bound=4
    ):
        self.discrete, self.image, self.pay, self.goal = discrete, image, pay, goal
        self.action_space = Discrete(3) if discrete else Box(-1, 1, (1,))
        parts = {"near": Box(-bound, bound, (2,)), "far": Box(-4, 4, (1,))}
        parts |= {"image": Box(0, 255, (side, side, 1), np.uint8)} if image else {}
        parts |= {"depth": Box(0, 1, (8, 8))} if depth else {}
        self.observation_space = Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def observe(self):
        numbers = self.np_random.uniform(-1, 2, 3).astype(np.float32)
        self.seen = {"near": numbers[:2], "far": numbers[2:]}
        if self.image:
            shape = self.observation_space["image"].shape
            self.seen["image"] = self.np_random.integers(256, size=shape, dtype=np.uint8)
        if "depth" in self.observation_space.spaces:
            self.seen["depth"] = self.np_random.random((8, 8), np.float32)
        return self.seen, {"action_mask": np.array([1, numbers[1] > 0, 1], np.int8)}

    def step(self, action):
        reward = self.pay * (1 - abs(float(np.sum(action)) - float(self.seen["near"][0])))
        seen, info = self.observe()
        info |= {"is_success": reward > self.goal} if self.goal else {}
        return seen, reward, bool(seen["far"][0] > 1.7), False, info


def act(seen):
    return seen["near"][:1].clip(-1, 1)


def other_act(seen):
    return -act(seen)


def squares(seen):
    return seen["near"] ** 2


def Encoder(space):
    import torch

    class Near(torch.nn.Linear):
        def forward(self, seen):
            return super().forward(seen["near"])

    return Near(2, 4)
'''


class Case(NamedTuple):
    value: str  # as `--set` takes it
    needs: tuple[str, ...] = ()  # the overrides beside which it has an effect. `.` is its own table


def case(value, *needs):
    return Case(value, needs)


DISCRETE = "env.kwargs.discrete=true"
IMAGE = ("env.kwargs.image=true", "expert.channels=[3, 3, 3]", ".channels=[3, 3, 3]")
LOGITS = DISCRETE, ".labels=probabilities"
PLAYS = ".validation.episodes=10"
GOALS = ("env={id='reach.py:Reach', max_episode_steps=6}", ".her={}")
LOGS = ("env=null", "evaluation=null", "expert=null", "demos={source='logs.zarr'}")
ESTIMATED = (*LOGS, ".updates=1", ".members=3", ".hidden=[4]", ".unknown_endings=truncated")
CURATED = (
    *LOGS,
    "datasets.logs={source='logs.zarr'}",
    "demos={from='logs'}",
    "estimate.enabled=false",
)
TEACHER = ("datasets.first={steps=9}", "students.t={datasets='first', updates=2}")
TABLE = (*LOGS, "demos.source=log.csv", ".observation_keys=x", ".action_key=push")

EXPERT_CASES = {
    "seed": case("1"),
    "target_return": case("-100"),
    "target_score": case("-100"),
    "max_steps": case("160"),
    "starts": case("2"),
    "start_steps": case("16", ".starts=2"),
    "num_envs": case("2"),
    "env_kwargs": case("{pay=1}"),
    "clip_rewards": case("true"),
    "return_ends_at": case("reward"),
    "average_weights": case("0.5"),
    "validation.every": case("32"),
    "validation.episodes": case("3"),
    "validation.confirm_episodes": case("5", ".target_return=-100"),
    "validation.margin": case("1e6", ".target_return=-100", ".validation.every=32"),
    "hidden": case("[5]"),
    "head_hidden": case("[5]"),
    "channels": case("[2, 2, 2]", *IMAGE),
    "shared": case("true"),
    "activation": case("gelu"),
    "lr": case("0.02"),
    "anneal": case("false"),
    "gamma": case("0.5"),
    "gae_lambda": case("0.5"),
    "batch_size": case("4"),
    "replay_size": case("40"),
    "warmup_steps": case("40"),
    "hold_steps": case("1", ".warmup_steps=64"),
    "steps_per_round": case("16"),
    "episodes_per_round": case("2"),
    "updates_per_round": case("3"),
    "epochs": case("3"),
    "n_step": case("2"),
    "reward_offset": case("-1"),
    "her": case("true", GOALS[0]),
    "her.strategy": case("final", *GOALS),
    "her.fraction": case("0.3", *GOALS),
    "normalize": case("false"),
    "normalize_every": case("8", "env.kwargs.bound=1e9"),
    "scale_values": case("false"),
    "layer_norm": case("true"),
    "normalize_advantages": case("false"),
    "double": case("false", ".target_every=1000", ".env_kwargs={pay=-3}"),
    "dueling": case("false"),
    "gap": case("0.1"),
    "value_range": case("[-0.1, 0.1]"),
    "loss": case("huber"),
    "weight_decay": case("0.5"),
    "max_grad_norm": case("0.001"),
    "target_every": case("2"),
    "tau": case("0.5"),
    "epsilon": case("0.5"),
    "epsilon_hold_steps": case("1", ".epsilon=0.5"),
    "epsilon_start": case("0.1"),
    "epsilon_end": case("0.9"),
    "epsilon_decay_steps": case("1000"),
    "temperature": case("5"),
    "clip": case("0.0001"),
    "value_weight": case("0"),
    "entropy_weight": case("0.5"),
    "alpha": case("2"),
    "alpha_lr": case("0.5"),
    "target_entropy": case("5"),
    "source": case("probe.py:other_act"),
}
STUDENT_CASES = {
    "seed": case("1"),
    "datasets": case("['demos', 'more']", "datasets.more={steps=9}"),
    "updates": case("7"),
    "batch_size": case("4"),
    "lr": case("0.02"),
    "precision": case("bfloat16"),
    "labels": case("intended", "demos.mix=[{noise=0.5}]"),
    "temperature": case("0.1", *LOGITS),
    "tie_weight": case("0.01", *LOGITS),
    "sample": case("true", DISCRETE),
    "sampling_temperature": case("0.001", DISCRETE, ".sample=true"),
    "validation.fraction": case("0.5"),
    "validation.every": case("2"),
    "validation.episodes": case("10"),
    "validation.max_episode_steps": case("1", PLAYS),
    "validation.env_kwargs": case("{pay=1}", PLAYS),
    "validation.stop_return": case("-100", ".validation.every=2"),
    "validation.target_return": case("-20", PLAYS),
    "optimizer": case("sgd"),
    "weight_decay": case("0.5"),
    "max_grad_norm": case("0.001"),
    "schedule": case("constant"),
    "warmup_updates": case("2"),
    "average_weights": case("0.9"),
    "normalize": case("false"),
    "channels": case("[2, 2, 2]", *IMAGE),
    "image_size": case("[8, 8]", *IMAGE, "env.kwargs.side=16"),
    "shift": case("1", *IMAGE),
    "pooling": case("spatial-softmax", *IMAGE),
    "encoder": case("probe.py:Encoder"),
    "history": case("3"),
    "picture_history": case("1", *IMAGE, ".history=2"),
    "horizon": case("3"),
    "execute": case("2", ".horizon=3"),
    "relative_to": case("far"),
    "depth_images": case("depth", "env.kwargs.depth=true"),
    "angles": case("far"),
    "feature_function": case("probe.py:squares"),
    "differences": case("true", ".history=2"),
    "jitter": case("0.5"),
    "hidden": case("[5]"),
    "head_hidden": case("[5]"),
    "activation": case("gelu"),
    "loss": case("mse"),
    "squash": case("flipped"),
    "top_fraction": case("0.5"),
    "value_weight": case("0"),
    "context": case("3"),
    "width": case("6"),
    "blocks": case("2"),
    "heads": case("1"),
    "dropout": case("0.5"),
    "norm_first": case("false"),
    "time_embedding": case("true"),
    "return_scale": case("100"),
    "target_return": case("-20"),
    "best_return": case("false"),
    "expectile": case("0.3"),
    "recurrent": case("true"),
    "lstm_size": case("5", ".recurrent=true"),
    "residual": case("true"),
    "draws": case("2"),
    "flow_steps": case("2"),
    "noise_scale": case("0.1"),
    "gamma": case("0.5"),
    "tau": case("0.5"),
    "unknown_endings": case("terminated", *LOGS, "estimate.enabled=false"),
    "beta": case("0.5"),
    "max_weight": case("1"),
    "alpha": case("0.1"),
    "critic_penalty": case("1"),
    "layer_norm": case("true"),
    "target_noise": case("0.05"),
    "noise_clip": case("0.01"),
    "actor_every": case("3"),
    "actor_lr": case("0.02"),
    "demo_steps": case("12"),
    "rounds": case("3"),
    "labels_per_round": case("9"),
    "num_envs": case("2"),
    "max_steps": case("50"),
    "reward": case("success", "env.kwargs.goal=2"),
    "actor_hidden": case("[5]"),
    "critic_hidden": case("[5]"),
    "n_step": case("2"),
    "noise": case("0.9"),
    "penalty": case("50"),
    "warmup_fraction": case("0.5"),
}
OTHER_CASES = {
    "seeds": case("1"),
    "env.id": case("Pendulum-v1", "env.kwargs={}"),
    "env.kwargs": case("{pay=1}"),
    "env.wrappers": case("FlattenObservation"),
    "env.wrappers.id": case("[{id='FlattenObservation'}]"),
    "env.wrappers.kwargs": case(
        "[{id='ClipReward', kwargs={max_reward=1}}]",
        "env.wrappers=[{id='ClipReward', kwargs={max_reward=2}}]",
    ),
    "env.max_episode_steps": case("2"),
    "env.frame_stack": case("2"),
    "env.observe": case("near"),
    "env.expert_observe": case("far", "env.observe=near"),
    "env.action_mask": case("true", DISCRETE),
    "tasks.env": case("{kwargs={pay=1}}", "tasks.t={}"),
    "tasks.expert": case("{lr=0.02}", "tasks.t={}"),
    "tasks.instruction": case("push", "tasks.t={}"),
    "demos.from": case("other", *CURATED, "datasets.other={source='other.zarr'}"),
    "demos.drop": case("0", *CURATED),
    "demos.keep": case("0-9", *CURATED),
    "demos.trim_start": case("1", *CURATED),
    "demos.trim_end": case("1", *CURATED),
    "demos.task": case("lift", *CURATED),
    "demos.seed": case("1"),
    "demos.source": case("logs.zarr", *LOGS, "demos.source=other.zarr"),
    "demos.policy": case("t", *TEACHER),
    "demos.replay": case("true"),
    "demos.steps": case("90"),
    "demos.episodes": case("3", "demos.steps=null", ".episodes=2"),
    "demos.sample": case("true"),
    "demos.mix": case("[{}, {noise=0.5}]"),
    "demos.mix.share": case("[{share=5}, {noise=0.5}]", "demos.mix=[{}, {noise=0.5}]"),
    "demos.mix.checkpoint": case("[{checkpoint=0}]"),
    "demos.mix.noise": case("[{noise=0.5}]"),
    "demos.mix.sample": case("[{sample=true}]"),
    "demos.mix.temperature": case("[{temperature=5}]", "demos.mix=[{sample=true}]"),
    "demos.env_kwargs": case("{pay=1}"),
    "demos.options.observation_keys": case("['x', 'kind']", *TABLE),
    "demos.options.action_key": case("kind", *TABLE),
    "demos.options.reward_key": case("pay", *TABLE),
    "demos.options.next_observation_keys": case("after", *TABLE),
    "demos.options.episode_key": case("unit", *TABLE),
    "demos.options.time_key": case("clock", *TABLE),
    "demos.options.terminated_key": case("stop", *TABLE),
    "demos.options.truncated_key": case("stop", *TABLE),
    "demos.options.max_gap": case("100", *TABLE, ".time_key=clock"),
    "demos.options.missing": case("drop", *TABLE, ".observation_keys=holes"),
    "demos.options.category_keys": case("kind", *TABLE, ".observation_keys=['x', 'kind']"),
    "demos.options.date_format": case(
        "%d/%m/%Y %H:%M", *TABLE, ".time_key=day", ".date_format=%m/%d/%Y %H:%M"
    ),
    "demos.options.decimal": case(",", *TABLE, "demos.source=commas.csv", ".decimal=."),
    "demos.options.action_kind": case("continuous", *TABLE, ".action_key=kind"),
    "demos.options.clip_actions": case(
        "true", "demos={source='wide.npz'}", "env.observe=near", "expert=null"
    ),
    "demos.options.resize": case("[9, 9]", *LOGS, "demos.source=images.zarr"),
    "demos.options.max_episode_steps": case("5", *TABLE),
    "demos.options.steps": case("10", *LOGS),
    "demos.options.task": case("lift", *LOGS),
    "demos.options.rate": case("30", *LOGS),
    "demos.options.robot": case("so100", *LOGS),
    "evaluation.score": case("max_reward"),
    "evaluation.episodes": case("3"),
    "evaluation.seed": case("5"),
    "evaluation.protocols": case("{again={episodes=3}}"),
    "evaluation.protocols.env_kwargs": case(
        "{again={env_kwargs={pay=1}}}", "evaluation.protocols={again={}}"
    ),
    "evaluation.protocols.episodes": case(
        "{again={episodes=3}}", "evaluation.protocols={again={}}"
    ),
    "estimate.enabled": case("false", *LOGS),
    "estimate.dataset": case("other", *ESTIMATED, "datasets.other={source='other.zarr'}"),
    "estimate.horizon": case("2", *ESTIMATED),
    "estimate.members": case("4", *ESTIMATED),
    "estimate.hidden": case("[5]", *ESTIMATED),
    "estimate.updates": case("2", *ESTIMATED),
    "estimate.max_steps": case("200", *ESTIMATED),
    "estimate.unknown_endings": case("terminated", *ESTIMATED),
}
# Those that change no weights, dataset or score here: what they do change, and the tests of that.
ELSEWHERE = {
    "name": ("the models' names", "flows/run/test_tracking.py"),
    "algo": ("the learner: each one's cases run here", "flows/settings/test_effects.py"),
    "threads": ("rounding, and so the cache key", "tasks/test_keys.py"),
    "device": ("where it runs", "flows/settings/test_placement.py"),
    "jobs": ("how many stages run at once", "flows/run/test_run.py"),
    "checkpoint_seconds": ("what a kill loses", "flows/run/test_interruptions.py"),
    "assume_unchanged": ("what reruns a stage", "tasks/test_reads.py"),
    "files": ("what reruns a stage", "tasks/test_reads.py"),
    "subprocesses": ("where envs step", "rl_core/rollout/test_rollouts.py"),
    "timeout_seconds": ("when a hung env is given up", "rl_core/envs/test_independence.py"),
    "allow_dependence": ("whether an env is refused", "rl_core/envs/test_independence.py"),
    "init": ("the weights that it starts from", "flows/run/test_graph.py"),
    "trust": ("whether bundled code runs", "flows/run/test_own.py"),
    "backbone": ("the weights, with timm", "rl_core/students/test_chunks.py"),
    "world_size": ("how many ranks train", "flows/run/test_ranks.py"),
    "nodes": ("where ranks run", "flows/run/test_ranks.py"),
    "rendezvous": ("where ranks meet", "flows/run/test_ranks.py"),
    "demos.num_envs": ("how many episodes play at once", "rl_core/rollout/test_demos.py"),
    "demos.processes": ("where demos are recorded", "tasks/test_chains.py"),
    "demos.successful": ("which episodes are kept", "rl_core/rollout/test_demos.py"),
    "demos.where_from": ("the refusal of a missing source", "flows/settings/test_no_effect.py"),
    "filter_key": ("a robomimic import", "artifacts/interop/test_import_robots.py"),
    "skip_missing": ("a robot dataset's import", "artifacts/interop/test_import_robots.py"),
    "fill_missing_chunks": ("a Zarr store's import", "artifacts/interop/test_import_stores.py"),
    "evaluation.num_envs": ("how many episodes play at once", "rl_core/rollout/test_rollouts.py"),
    "evaluation.reference": ("the normalised score", "flows/compare/test_scores.py"),
    "reference.random": ("the normalised score", "flows/compare/test_scores.py"),
    "reference.expert": ("the normalised score", "flows/compare/test_scores.py"),
    "schedule.cron": ("when `up` runs it", "flows/up/test_up.py"),
    "schedule.timezone": ("when `up` runs it", "flows/up/test_up.py"),
    "schedule.interval": ("when `up` runs it", "flows/up/test_up.py"),
    "promotion.policies": ("who is promoted", "flows/compare/test_promotion.py"),
    "promotion.episodes": ("the decision", "flows/compare/test_promotion.py"),
    "promotion.on_estimates": ("which alias moves", "flows/compare/test_nights.py"),
    "promotion.margin": ("the decision", "flows/compare/test_promotion.py"),
    "promotion.confidence": ("the decision", "flows/compare/test_promotion.py"),
    "promotion.task_margin": ("the decision", "flows/compare/test_task_scores.py"),
    "promotion.waive_tasks": ("the decision", "flows/compare/test_task_scores.py"),
    "corrections": ("what is drawn from interventions", "rl_core/data/test_corrections.py"),
    "mistake_steps": ("what is drawn from interventions", "rl_core/data/test_corrections.py"),
    "cell_features": ("how a grid is read", "rl_core/nets/test_grid.py"),
    "goal_difference": ("how goals are read", "rl_core/students/test_defaults.py"),
    "text_encoder": ("how words are read", "tasks/test_task_stages.py"),
    **dict.fromkeys(
        (
            *("demos.drop_duplicates", "demos.drop_worst", "demos.keep_tasks", "demos.remove"),
            *("demos.mark_failed", "demos.mark_successful", "demos.rename", "demos.segments"),
            *("demos.task_of", "demos.trim_idle"),
        ),
        ("a curated dataset", "artifacts/curation/test_edit.py"),
    ),
}
REFUSED = (
    "has no effect|does nothing|must be|cannot be|does not suit|needs? .*(logits|goal|success)"
)
# The others must have an effect, or be refused, without their `needs` too. Recipes have long set
# the first with no target. The rest would show there only at a larger budget.
ONLY_WITH_NEEDS = (
    "validation.confirm_episodes",
    "double",
    "normalize_every",
    "hold_steps",
    "datasets",
    "depth_images",
)

# Each algorithm's tiny budget. It takes those of these that it has.
EXPERT = {
    **{"max_steps": 128, "num_envs": 4, "hidden": [4], "batch_size": 8, "steps_per_round": 32},
    **{"updates_per_round": 2, "epochs": 2, "lr": 0.05, "target_every": 3},
    **{"epsilon_decay_steps": 30, "source": "probe.py:act"},
}
STUDENT = {
    **{"updates": 6, "batch_size": 8, "hidden": [4], "lr": 0.05, "width": 4, "blocks": 1},
    **{"context": 2, "warmup_updates": 1, "rounds": 2, "labels_per_round": 6},
    "max_steps": 40,
}


def keys_of(model, prefix=""):
    """Without the tables that are always there, which are no settings themselves."""
    for name, field in model.model_fields.items():
        name = field.alias or name
        nested = model is not TaskConfig and next(nested_models(field.annotation), None)
        if model is Experiment and name in ("expert", "datasets", "students"):
            continue
        if not nested or not (model is Experiment or isinstance(field.default, nested)):
            yield prefix + name
        if nested:
            yield from keys_of(nested, f"{prefix}{name}.")


def elsewhere(key):
    return next((name for name in ELSEWHERE if f".{key}".endswith(f".{name}")), None)


SETTINGS = [
    *(("expert.", algo, key) for algo, a in EXPERTS.items() for key in keys_of(a.config)),
    *(("students.s.", algo, key) for algo, a in STUDENTS.items() for key in keys_of(a.config)),
    *(("", "", key) for key in keys_of(Experiment)),
]
COMPUTED = {}  # by key: a stage's output, and what it gives
CASES = {"expert.": EXPERT_CASES, "students.s.": STUDENT_CASES, "": OTHER_CASES}


def tiny(algorithms, algo, budget):
    fields = algorithms[algo].config.model_fields
    return {"algo": algo} | {key: value for key, value in budget.items() if key in fields}


def tiny_experiment(table, algo):
    expert = algo if table == "expert." else "ppo"
    student = algo if table == "students.s." else "bc"
    continuous = EXPERTS[expert].config.continuous and STUDENTS[student].config.continuous
    settings = tiny(EXPERTS, expert, EXPERT) | {
        "validation": {"episodes": 2, "confirm_episodes": 4}
    }
    if expert == "load":
        del settings["max_steps"], settings["num_envs"]
    students = {"s": tiny(STUDENTS, student, STUDENT)}
    if student == "finetune":
        students["s"] |= {"init": "first", "validation": {"episodes": 11}}
        students["first"] = tiny(STUDENTS, "bc", STUDENT)
    return {
        "env": {
            "id": "probe.py:Probe",
            "kwargs": {"discrete": not continuous},
            "max_episode_steps": 6,
        },
        "expert": settings,
        "demos": {"steps": 40},
        "students": students,
        "evaluation": {"episodes": 2},
    }


def write_inputs(folder):
    generator = np.random.default_rng(0)
    (folder / "probe.py").write_text(CODE)
    shutil.copy(TESTS.parent / "examples/own/reach.py", folder)
    spaces = {"logs": Box(-4, 4, (2,)), "other": Box(-4, 4, (2,))}
    for name, space in (spaces | {"images": Box(0, 255, (8, 8, 3), np.uint8)}).items():
        space.seed(len(name))
        with DatasetWriter(folder / f"{name}.zarr", space, Box(-2, 2, (1,))) as writer:
            for ending, steps in (("terminated", 4), ("truncated", 7), ("unknown", 5)) * 20:
                seen = np.stack([space.sample() for _ in range(steps + 1)])
                actions = generator.uniform(-2, 2, (steps, 1))
                writer.add(Episode(seen, actions, 1 + actions[:, 0], ending))
    flags = {"terminals": np.arange(20) % 5 == 4, "timeouts": np.zeros(20, bool)}
    rows = generator.uniform(-2, 2, (20, 4)).astype(np.float32)
    arrays = {"observations": rows[:, :2], "actions": rows[:, 2:3], "rewards": rows[:, 3]}
    np.savez(folder / "wide.npz", **arrays, **flags)
    lines = ["x;push;pay;after;unit;clock;stop;kind;holes;day"]
    for row, (x, push) in enumerate(generator.uniform(-1, 1, (40, 2))):
        clock, holes = row + 50 * (row >= 20), "" if row == 7 else x
        flags = f"{row // 10};{clock};{int(row % 8 == 7)};{row % 3}"
        day = f"01/02/2024 23:{40 + row}" if row < 20 else f"02/02/2024 00:{row - 20:02}"
        lines.append(f"{x};{push};{row};{x + 1};{flags};{holes};{day}")
    (folder / "commas.csv").write_text(
        "x;push\n" + "".join(f"1,{i:03};2,{i:03}\n" for i in range(40))
    )
    (folder / "log.csv").write_text("\n".join(lines) + "\n")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("effects"))
    with (
        contextlib.chdir(folder),
        torch_threads(1),
        memoized_lookups(),
        # Recording and verifying a tape takes longer than the few updates that it would replay.
        mock.patch("demoflow.rl_core.nets.tape.MAX_BYTES", 0),
        # Budgets that no setting lowers.
        mock.patch("demoflow.rl_core.estimation.support.MAX_UPDATES", 60),
        mock.patch("demoflow.rl_core.envs.independence.MAX_STEPS", 12),
    ):
        yield folder


@functools.cache
def graph_of(settings, *overrides):
    """Most cases compare with the same few. `settings` is JSON."""
    return load_graph(json.loads(settings), overrides, workspace=".demoflow")


def results(settings, overrides):
    """What each stage gives, as far as it is asked for. Earlier results are reused."""
    graph = graph_of(json.dumps(settings), *overrides)
    home, outputs, datasets = graph.experiment.workspace, {}, {}
    home.create()
    for stage in graph.seeded(graph.experiment.seeds[0]):
        inputs = {role: outputs[name].ref for role, name in stage.inputs.items()}
        if (key := stage.key(inputs)) not in COMPUTED:
            COMPUTED[key] = computed(Slot(home, stage.kind, key), stage, inputs)
        output, gives = COMPUTED[key]
        outputs[stage.name] = output
        if stage.kind == "demos" and not stage.task:
            datasets[stage.name] = output.path
            graph.check_datasets(datasets)
        yield stage.name, gives


def computed(slot, stage, inputs):
    slot.begin()
    module = stage.references[0].partition(":")[0]
    compute = importlib.import_module(module, "demoflow.rl_core").compute
    job = Job(stage, inputs, str(slot.workspace.root), str(slot.partial))
    result: Result = compute(job, Journal(slot.partial, stage.checkpoint_seconds))
    output = commit_output(slot, stage, inputs, result, seconds=0)
    return output, outcome(stage.kind, output)


def outcome(kind, output):
    """Not a policy's digest, which covers its settings, whether they are used or not."""
    if kind == "evaluation":  # whose digest covers its policy's
        score = json.loads((output.path / "score.json").read_text())
        return score["returns"], score["scores"]
    if kind not in ("expert", "student"):
        return output.ref.digest
    weights = [file.read_bytes() for file in sorted(output.folder.rglob("*.safetensors"))]
    history = (output.folder / "history.jsonl").read_text()
    validations = re.findall("validation_|held_out_", history)
    if "kept" in output.manifest["metrics"]:  # fine-tuning, which so briefly keeps its start
        weights.append([point[:3] for point in JournalReader(output.folder).read()[0]])
    played = {k: v for k, v in output.manifest["metrics"].items() if k.startswith("validation")}
    return weights, len(validations), played


def differs(settings, needs, change):
    """An import's option may also give a result where there was a refusal."""
    before = results(settings, needs)
    refused = DemoflowError if change.startswith("demos.options.") else ()
    for after in results(settings, [*needs, change]):
        try:
            if next(before, None) != after:
                return True
        except refused:
            return True
    return next(before, None) is not None


def test_a_setting_that_only_changes_the_cache_keys_is_no_effect(folder):
    assert not differs(tiny_experiment("", ""), [], "expert.validation.confirm_episodes=5")


@pytest.mark.parametrize(
    ("table", "key"),
    sorted({(table, key) for table, _, key in SETTINGS if not elsewhere(key)}),
)
def test_a_setting_changes_a_result_or_is_refused(folder, table, key):
    assert key in CASES[table], "a new setting needs a case here"
    value, needs = CASES[table][key]
    own = table or key.rpartition(".")[0] + "."
    needs = [own + need[1:] if need.startswith(".") else need for need in needs]
    # An entry of a list or of a named table is changed by setting the whole of that.
    name = table + re.sub(r"(wrappers|mix|protocols)\.\w+$", r"\1", key)
    name = re.sub(r"^tasks\.", "tasks.t.", name)
    works, refusals = [], []
    for algo in [algo for t, algo, k in SETTINGS if (t, k) == (table, key)]:
        settings = tiny_experiment(table, algo)
        if value == "flipped":
            change = f"{name}={json.dumps(not STUDENTS[algo].config.model_fields[key].default)}"
        else:
            change = f"{name}={value}"
        contexts = [needs, *[[]] * (bool(table and needs) and key not in ONLY_WITH_NEEDS)]
        contexts += [[*needs, DISCRETE]] * (algo == "cql" and not needs)  # another learner
        for context in contexts:
            if algo == "dqn":
                context = [c.replace("'reach.py:Reach'", "'BitFlip'") for c in context]
            try:
                assert differs(settings, context, change), f"{algo} ignores it, beside {context}"
                works.append(algo)
            except InputError as error:
                assert re.search(REFUSED, str(error)), algo
                refusals.append(f"{algo}: {error}")
    assert works, refusals


def test_no_case_outlives_its_setting():
    for table, cases in CASES.items():
        assert set(cases) <= {key for t, _, key in SETTINGS if t == table}
    assert set(ELSEWHERE) == {elsewhere(key) for _, _, key in SETTINGS} - {None}


@pytest.mark.parametrize("key", ELSEWHERE)
def test_a_setting_that_changes_no_result_here_has_its_own_tests(key):
    word = key.rpartition(".")[2].replace("_", "[_-]").replace("tasks", "tasks?")  # as a flag
    assert re.search(rf"\b{word}\b", (TESTS / ELSEWHERE[key][1]).read_text())
