"""Play random sequences of edits, runs, kills, refreshes and `gc`, and count the wrong ones.

The sequences are those of tests/cache_model.py. `--sabotage` breaks the cache, to show that they
can tell, and stops at the first that does.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from measuring import print_heading, print_row

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from bare_runs import Runner
from cache_model import Model

SABOTAGES = {
    # The user's code is left out of keys.
    "key": ("demoflow.rl_core.usercode.sources.Sources.of_user", lambda self: {}),
    # Outputs forget what their stages read.
    "reads": ("demoflow.tasks.cache._beyond_the_key", lambda reads, stage: []),
    # A checkpoint is kept, and what went into it is forgotten.
    "checkpoints": (
        "demoflow.artifacts.store.outputs.Slot.abandon",
        lambda slot: shutil.rmtree(slot.partial / "reads"),
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first sequence")
    parser.add_argument("--sabotage", choices=SABOTAGES)
    arguments = parser.parse_args()
    if arguments.sabotage:
        mock.patch(*SABOTAGES[arguments.sabotage]).start()
    played = wrong = 0
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(Path(folder).resolve())
        model = Model(runner, Path(folder).resolve())
        for seed in range(arguments.seed, arguments.seed + arguments.sequences):
            played += 1
            try:
                model.play(seed)
            except AssertionError as error:
                print(error, file=sys.stderr)
                wrong += 1
                if arguments.sabotage:
                    break
        runner.close()
    print_heading("Sequences", "Wrong", "In them")
    print_row(played, wrong, ", ".join(f"{n} {what}" for what, n in model.counts.items()))
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
