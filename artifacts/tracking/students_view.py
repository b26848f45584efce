"""The page of MLflow's UI that compares some students."""

import json
from collections.abc import Sequence
from urllib.parse import quote, urlencode

from .mlflow_adapter import share_view
from .runs import Tracker

SCORES = ("mean_score", "score_low", "score_high")
ESTIMATES = ("estimated_return", "straying", "estimate_low", "estimate_high")
OTHERS = ("trial_success_rate", "trials", "final_held_out_loss")
MAX_PARAMS = 6


def students_page(tracker: Tracker, experiment_id: str, run_ids: Sequence[str]) -> tuple[str, str]:
    """Its path and query: their runs, the best first, with their scores and what differs.

    MLflow's own compare page opens on whatever comes first in the alphabet.
    """
    runs = [tracker.client.get_run(run_id) for run_id in run_ids]
    logged = {name for run in runs for name in run.data.metrics}
    metrics = [name for name in (*SCORES, *ESTIMATES, *OTHERS) if name in logged] or ["loss"]
    shared = set.intersection(*(set(run.data.params) for run in runs))
    params = sorted(name for name in shared if len({run.data.params[name] for run in runs}) > 1)
    columns = {f"metrics.`{name}`": 130 for name in metrics}
    columns |= {f"params.`{name}`": 110 for name in params[:MAX_PARAMS]}
    query = f"attributes.run_id IN ({', '.join(map(repr, run_ids))})"
    # A loss is no score, and its highest is not the best.
    order = "tags.`mlflow.runName`" if "loss" in metrics[0] else f"metrics.`{metrics[0]}`"
    view = {"viewStateShareKey": share_view(tracker.client, experiment_id, query, order, columns)}
    # A cached stage's run is in the experiment that computed it.
    experiments = list(dict.fromkeys([experiment_id, *(run.info.experiment_id for run in runs)]))
    if len(experiments) == 1:
        return f"experiments/{experiment_id}/runs", urlencode(view)
    view["experiments"] = json.dumps(experiments)
    return "compare-experiments/s", urlencode(view, quote_via=quote)
