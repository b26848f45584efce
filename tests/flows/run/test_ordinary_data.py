"""A log with a glitch, through the command line."""

import numpy as np
from projects import stage


def test_one_long_log_with_an_outlier_is_learned_judged_and_plotted(project):
    seen = np.random.default_rng(0).uniform(-1, 1, (2000, 2))
    actions = seen[:, :1] / 2
    actions[1234] = 65535
    rows = "".join(f"{x},{y},{action}\n" for x, y, action in np.c_[seen, actions])
    project.write("log.csv", f"x,y,valve\n{rows}")
    demos = '[demos]\nsource = "log.csv"\noptions.action_key = "valve"\n'
    project.write("tiny.toml", f"{demos}[students.bc]\nupdates = 200\nhidden = [16]\nlr = 0.01\n")
    for cached in (False, True):
        outcome = project.call("run", "tiny.toml", "--json")
        assert outcome.status == 0, outcome.stderr
        assert "step 1234 of episode 0" in " ".join(outcome.stderr.split())
        assert stage(outcome.json, "bc")["cached"] == cached
        assert stage(outcome.json, "bc")["metrics"]["held_out_action_error"] < 0.01

    assert project.call("report", "tiny.toml", "--output", "page.html").status == 0
    assert "held-out episode 0, steps " in (project.folder / "page.html").read_text()
