"""An estimate's stage: a policy's return, estimated from a dataset alone."""

import json
from pathlib import Path

from ...artifacts.datasets.reader import open_dataset
from ...artifacts.policies.storage import read_policy
from ...artifacts.store.files import hash_json
from ...artifacts.store.journal import Journal
from ...rl_core.estimation.config import EstimateConfig
from ...rl_core.estimation.logs import NoEstimate
from ...rl_core.estimation.rollouts import estimate_returns
from ..workers.job import Job, Result

METRICS = {
    "value": "estimated_return",
    "low": "estimate_low",
    "high": "estimate_high",
    "straying": "straying",
    "logged": "logged_return",
}


def compute(job: Job, journal: Journal) -> Result:
    """A dataset that allows no estimate gives an empty one: its students are still wanted."""
    settings, demos = job.stage.settings, open_dataset(job.input("demos").path)
    estimate = {}
    if demos.has_rewards:
        policy = read_policy(job.input("policy").path, **settings["acting"])
        table, config = demos.table(Path(job.folder)), EstimateConfig(**settings["estimate"])
        try:
            (estimate,) = estimate_returns({"the policy": policy}, table, config, journal)
            if "left_out" in estimate:
                journal.warn(estimate["left_out"])
        except NoEstimate as error:
            journal.warn(str(error))
    job.result_path.mkdir(exist_ok=True)
    (job.result_path / "estimate.json").write_text(json.dumps(estimate))
    metrics = {
        METRICS[name]: value
        for name, value in estimate.items()
        if name in METRICS and value is not None
    }
    return Result(hash_json(estimate), metrics)
