"""Where each algorithm is registered. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .config import ExpertConfig, StudentConfig
from .errors import InputError, suggest
from .expert_configs import DQNConfig, LoadConfig, OffPolicyPPOConfig, PPOConfig, SACConfig
from .references import load_reference
from .sources import is_reference
from .student_configs import BCConfig, DAggerConfig, DistillConfig, DTConfig, IQLConfig

C = TypeVar("C", covariant=True)


@dataclass(frozen=True)
class Algorithm(Generic[C]):
    config: type[C]
    learner: str  # ".module:Class", imported when a stage needs it


EXPERTS: dict[str, Algorithm[ExpertConfig]] = {
    "dqn": Algorithm(DQNConfig, ".dqn:DQN"),
    "ppo": Algorithm(PPOConfig, ".ppo:PPO"),
    "offpolicy-ppo": Algorithm(OffPolicyPPOConfig, ".offpolicy_ppo:OffPolicyPPO"),
    "sac": Algorithm(SACConfig, ".sac:SAC"),
    "load": Algorithm(LoadConfig, ""),  # learns nothing
}

STUDENTS: dict[str, Algorithm[StudentConfig]] = {
    "bc": Algorithm(BCConfig, ".bc:BC"),
    "distill": Algorithm(DistillConfig, ".distill:Distill"),
    "dt": Algorithm(DTConfig, ".dt:DT"),
    "iql": Algorithm(IQLConfig, ".iql:IQL"),
    "dagger": Algorithm(DAggerConfig, ".dagger:DAgger"),
}

# A stored policy names its kind. These names are part of the policy format.
POLICIES: dict[str, str] = {
    "q": ".dqn:QPolicy",
    "actor-critic": ".actor_critic:ActorCritic",
    "squashed-gaussian": ".sac:SquashedGaussian",
    "mlp": ".bc:MLPPolicy",
    "dt": ".dt:DecisionTransformer",
    "imported-mlp": ".imported_mlp:ImportedMLP",
    "function": ".function_policy:FunctionPolicy",
}


def expert_algorithm(algo: str) -> Algorithm[ExpertConfig]:
    return _algorithm(algo, EXPERTS, ExpertConfig, ("explore", "learn"))


def student_algorithm(algo: str) -> Algorithm[StudentConfig]:
    return _algorithm(algo, STUDENTS, StudentConfig, ("update",))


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
    return Algorithm(config, algo)
