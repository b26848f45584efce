"""Parse `[expert]` and `[students.NAME]`, whose keys depend on their `algo`."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from ...rl_core.algorithms import STUDENTS, Algorithm, expert_algorithm, student_algorithm
from ...rl_core.base.config import Config
from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.parsing import about, parse
from ...rl_core.base.student_config import StudentConfig
from .documents import table_at

C = TypeVar("C", bound=Config)

# Students' names that would be taken for a method, though it is not one of our students.
OTHER_METHODS = """
    a2c act airl awac awr bcq bear bet cal-ql crr ddpg decision-transformer diffusion
    distillation dqn edac flow gail gcbc gmm ibc iq-learn lstm marwil mopo ppo rebrac rnn rvs
    sac sqil td3 transformer trpo vla vq-bet
""".split()  # noqa: SIM905


def parse_expert(settings: Any) -> ExpertConfig:
    table = table_at(settings, "expert")
    return _parse(expert_algorithm, table, "expert", _default_expert(table))


def expert_settings(table: dict[str, Any]) -> set[str]:
    """The keys that this table's algorithm has."""
    with about("expert.algo"):
        return set(expert_algorithm(_algo_in(table, _default_expert(table))).config.model_fields)


def _default_expert(table: dict[str, Any]) -> str:
    return "load" if "source" in table else "ppo"


def parse_student(name: str, settings: Any) -> StudentConfig:
    table = table_at(settings, f"students.{name}")
    return _parse(student_algorithm, table, f"students.{name}", _algo_by_name(name, table))


def _algo_by_name(name: str, settings: dict[str, Any]) -> str:
    """For a student with no `algo`. A known method's name never means another method."""
    words = re.split(r"[-_]+|(?<=[a-z]{2})(?=\d+$)", name.lower())
    spans = ("".join(words[i:j]) for i in range(len(words)) for j in range(len(words), i, -1))
    known = {algo.replace("-", ""): algo for algo in (*STUDENTS, *OTHER_METHODS)}
    named = [known[span] for span in spans if span in known]
    if "algo" in settings or set(named) <= {"bc"}:
        return "bc"
    if (whole := known.get(re.sub("[-_]", "", name.lower()))) in STUDENTS:
        return whole
    raise InputError(
        f"students.{name}: this reads like the method '{next(n for n in named if n != 'bc')}', but "
        f"with no `algo` it would be trained as 'bc'. Set its algo to one of ours "
        f"({', '.join(STUDENTS)}), or to your own."
    )


def _algo_in(table: dict[str, Any], default: str) -> str:
    algo = str(table.get("algo", default)).strip()
    return algo if ":" in algo else algo.lower().replace("_", "-")


def _parse(
    find: Callable[[str], Algorithm[C]], table: dict[str, Any], place: str, default: str
) -> C:
    algo = _algo_in(table, default)
    with about(f"{place}.algo"):
        config = find(algo).config
    return parse(config, table | {"algo": algo}, place)
