"""Where each algorithm is registered. Imports no torch.

This file is in no cache key, so that adding an algorithm reruns no other: a stage is keyed by the
references that it takes from here. So it holds names, and nothing that could change a result.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .base.errors import InputError, suggest
from .base.expert_config import ExpertConfig
from .base.student_config import StudentConfig
from .usercode.references import load_reference
from .usercode.sources import is_reference

C = TypeVar("C", covariant=True)


@dataclass(frozen=True)
class Algorithm(Generic[C]):
    learner: str  # a reference, loaded when a stage needs it
    settings: str | type[C]  # its config's class, or a reference to that

    @property
    def config(self) -> type[C]:
        settings: Any = self.settings
        return load_reference(settings) if isinstance(settings, str) else settings


def _ours(module: str, learner: str) -> Algorithm[Any]:
    """`bc.py` has `BC`, and `bc_config.py` beside it has `BCConfig`."""
    return Algorithm(f"{module}:{learner}", f"{module}_config:{learner}Config")


EXPERTS: dict[str, Algorithm[ExpertConfig]] = {
    "dqn": _ours(".experts.dqn", "DQN"),
    "ppo": _ours(".experts.ppo", "PPO"),
    "offpolicy-ppo": _ours(".experts.offpolicy_ppo", "OffPolicyPPO"),
    "sac": _ours(".experts.sac", "SAC"),
    "load": Algorithm("", ".experts.load_config:LoadConfig"),  # learns nothing
}

STUDENTS: dict[str, Algorithm[StudentConfig]] = {
    "bc": _ours(".students.bc", "BC"),
    "distill": _ours(".students.distill", "Distill"),
    "dt": _ours(".students.dt", "DT"),
    "flow-matching": _ours(".students.flow_matching", "FlowMatching"),
    "iql": _ours(".students.iql", "IQL"),
    "td3bc": _ours(".students.td3bc", "TD3BC"),
    "cql": _ours(".students.cql", "CQL"),
    "dagger": _ours(".students.dagger", "DAgger"),
    # It has a loop of its own.
    "finetune": Algorithm(".finetuning.loop:finetune", ".finetuning.config:FinetuneConfig"),
}

# A stored policy names its kind. These names are part of the policy format.
POLICIES: dict[str, str] = {
    "q": ".experts.dqn:QPolicy",
    "actor-critic": ".nets.actor_critic:ActorCritic",
    "squashed-gaussian": ".experts.sac:SquashedGaussian",
    "mlp": ".nets.mlp_policy:MLPPolicy",
    "dt": ".students.dt:DecisionTransformer",
    "chunked-mlp": ".students.bc:ChunkedMLP",
    "flow-matching": ".students.flow_matching:FlowPolicy",
    "residual": ".finetuning.residual:ResidualPolicy",
    "residual-chunks": ".finetuning.residual:ResidualChunkPolicy",
    "imported-mlp": ".nets.imported_mlp:ImportedMLP",
    "function": ".rollout.function_policy:FunctionPolicy",
    "scripted": ".rollout.scripted_policy:ScriptedPolicy",
}
# A stored policy may name these as its `feature_function` without asking for trust.
FEATURE_FUNCTIONS = (
    "demoflow.flows.recipes.pusht_features:corners",
    "demoflow.flows.recipes.metaworld_features:offsets",
)


def expert_algorithm(algo: str) -> Algorithm[ExpertConfig]:
    return _algorithm(algo, EXPERTS, ExpertConfig, ("explore", "learn"))


def student_algorithm(algo: str) -> Algorithm[StudentConfig]:
    return _algorithm(algo, STUDENTS, StudentConfig, ("update",))


def learner_of(config: ExpertConfig | StudentConfig) -> Any:
    """The class that a training loop builds for this config."""
    find = expert_algorithm if isinstance(config, ExpertConfig) else student_algorithm
    return load_reference(find(config.algo).learner)


def policy_kind(policy: object) -> str:
    """Its name in POLICIES, or else its class's."""
    cls = type(policy)
    home = f"{cls.__module__.removeprefix('demoflow.rl_core')}:{cls.__name__}"
    return next((kind for kind, known in POLICIES.items() if known == home), cls.__name__)


def _algorithm(
    algo: str, ours: Mapping[str, Algorithm[Any]], base: type, methods: tuple[str, ...]
) -> Algorithm[Any]:
    """One of ours by its name, or the user's own by a reference."""
    if algo in ours:
        return ours[algo]
    if not is_reference(algo):
        raise InputError(f"unknown algorithm '{algo}'. {suggest(algo, ours)}")
    learner = load_reference(algo)
    for method in (*methods, "state_dict", "load_state_dict"):
        if not hasattr(learner, method):
            raise InputError(f"{algo} is no learner, as it has no method `{method}`.")
    config = getattr(learner, "Config", base)
    if not (isinstance(config, type) and issubclass(config, base)):
        raise InputError(f"{algo}.Config should be a subclass of {base.__name__}.")
    return Algorithm(algo, config)
