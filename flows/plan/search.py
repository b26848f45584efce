"""The settings that `tune` tries: their ranges, and Optuna's choice of the next ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...rl_core.base.errors import InputError
from .grid import split_values

KINDS = ("log", "uniform", "int", "logint")
RANDOM_TRIALS = 8  # before TPE has enough to go on
FORMS = "log:LOW:HIGH, uniform:LOW:HIGH, int:LOW:HIGH, logint:LOW:HIGH or a list A,B,C"


@dataclass(frozen=True)
class Param:
    """A setting to tune. Its values are text, as `--set` takes them."""

    key: str
    kind: str  # one of KINDS, or "list"
    values: tuple[str, ...]  # a range's two ends, or the list

    @classmethod
    def parse(cls, text: str) -> "Param":
        key, _, spec = (part.strip() for part in text.partition("="))
        kind, *ends = (part.strip() for part in spec.split(":"))
        if key and kind.lower() in KINDS:
            return cls._range(key, kind.lower(), ends)
        values = tuple(dict.fromkeys(split_values(spec)))
        if not key or len(values) < 2:
            raise InputError(f"--param takes KEY= and then {FORMS}, not '{text[:200]}'.")
        return cls(key, "list", values)

    @classmethod
    def _range(cls, key: str, kind: str, ends: list[str]) -> "Param":
        try:
            low, high = map(float, ends)
        except ValueError:
            raise InputError(f"--param {key}: a range is {kind}:LOW:HIGH, with numbers.") from None
        if not (low < high and math.isfinite(high - low)):
            raise InputError(f"--param {key}: LOW must be below HIGH, and both must be finite.")
        if "log" in kind and low <= 0:
            raise InputError(f"--param {key}: a {kind} range must be above 0.")
        if "int" in kind and not (low.is_integer() and high.is_integer()):
            raise InputError(f"--param {key}: an {kind} range takes whole numbers.")
        return cls(key, kind, tuple(str(int(end) if "int" in kind else end) for end in (low, high)))

    @property
    def examples(self) -> tuple[str, ...]:
        """Values to check. Whole ends pass for a count, though nothing between them would."""
        if self.kind not in ("log", "uniform"):
            return self.values
        low, high = map(float, self.values)
        return *self.values, str(low + min(high - low, 1) / 2)

    def suggest(self, trial: Any) -> str:
        if self.kind == "list":
            return trial.suggest_categorical(self.key, self.values)
        log = "log" in self.kind
        if "int" in self.kind:
            return str(trial.suggest_int(self.key, *map(int, self.values), log=log))
        low, high = map(float, self.values)
        value = trial.suggest_float(self.key, low, high, log=log)
        # To about a hundredth of the range, so that the `--set` line is short and still exact.
        width = min(value, high - low) if log else high - low
        return repr(min(max(round(value, 2 - math.floor(math.log10(width))), low), high))


class Search:
    """The same scores give the same suggestions, so a study is resumed by running it again."""

    def __init__(self, params: Sequence[Param], seed: int = 0, sampler: str = "tpe") -> None:
        import optuna  # an extra

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        chooser = (
            optuna.samplers.RandomSampler(seed)
            if sampler == "random"
            # A trial that has no score yet counts as a bad one, which spreads a batch out.
            else optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=RANDOM_TRIALS, constant_liar=True
            )
        )
        self.params, self.study = params, optuna.create_study(sampler=chooser, direction="maximize")

    def ask(self) -> tuple[int, Mapping[str, str]]:
        """The next trial's number, and its value for each key."""
        trial = self.study.ask()
        return trial.number, {param.key: param.suggest(trial) for param in self.params}

    def tell(self, number: int, score: float | None) -> None:
        """A trial that failed counts as the worst: Optuna would learn nothing from a failure."""
        self.study.tell(number, -math.inf if score is None else score)
