"""Simulate real trials: how often the tests are wrong, and how many trials they need."""

import argparse

import numpy as np
from measuring import print_heading, print_row

from demoflow.flows.compare.real_trials import TrialPair, trial_test
from demoflow.flows.settings.promotion_config import PromotionConfig
from demoflow.rl_core.base.trial_statistics import Outcome, ab_test

MAX_TRIALS = 2000


def blind_trials(rates, generator):
    """A fair coin picks each trial's model, as `serve` does."""
    arms = generator.integers(2, size=MAX_TRIALS)
    successes = generator.random(MAX_TRIALS) < np.array(rates)[arms]
    return list(map(Outcome, arms.tolist(), successes.tolist()))


def trials_for(pairs, outcomes):
    arms = np.array([outcome.arm for outcome in outcomes])
    return 1 + max(np.flatnonzero(arms == arm)[pairs - 1] for arm in (0, 1))


def ab_row(rates, runs, generator):
    """The test ends at its first verdict, so one call is a look after every trial."""
    verdicts, lengths = [], []
    for _ in range(runs):
        result = ab_test(outcomes := blind_trials(rates, generator))
        verdicts.append(result.verdict)
        if result.verdict in ("first", "second"):
            lengths.append(trials_for(result.pairs, outcomes))
    shares = [f"{verdicts.count(verdict) / runs:.1%}" for verdict in ("first", "second")]
    needed = np.percentile(lengths, [50, 80]).round() if rates[0] != rates[1] else None
    print_row(
        "{} and {}".format(*rates),
        *shares,
        *(["", ""] if needed is None else map("{:.0f}".format, needed)),
    )


def asks_until_promoted(rates, generator, asks=10, batch=10):
    """A user adds a batch of trials of each version, and calls `promote` again."""
    versions, trials, test = [{"model": name, "policy": name} for name in "ab"], [], None
    for ask in range(1, asks + 1):
        for version, rate in zip(versions, rates, strict=True):
            successes = int(generator.binomial(batch, rate))
            trials.append(version | {"task": None, "successes": successes, "episodes": batch})
        won, _, test = trial_test(TrialPair(*versions, trials), test, PromotionConfig())
        if won:
            return ask
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    generator, runs = np.random.default_rng(arguments.seed), arguments.runs

    print_heading("Success rates", "First wins", "Second wins", "Median trials", "80th percentile")
    for rates in [
        (0.5, 0.5),
        (0.9, 0.9),
        (0.9, 0.3),
        (0.9, 0.5),
        (0.8, 0.5),
        (0.9, 0.7),
        (0.7, 0.5),
        (0.9, 0.8),
    ]:
        ab_row(rates, runs, generator)

    print_heading("Success rates", "Promoted by ask 1", "By ask 3", "By ask 10")
    for rates in [(0.5, 0.5), (0.9, 0.9), (0.9, 0.3), (0.9, 0.5), (0.8, 0.5)]:
        asks = [asks_until_promoted(rates, generator) or np.inf for _ in range(runs // 4)]
        shares = (f"{np.mean(np.array(asks) <= most):.1%}" for most in (1, 3, 10))
        print_row("{} and {}".format(*rates), *shares)


if __name__ == "__main__":
    main()
