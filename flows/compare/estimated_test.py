"""With no env, set a candidate's estimate against the champion's, both from the newer logs."""

from ...artifacts.loading import load_policy, policy_folder
from ...artifacts.policies.description import read_description
from ...artifacts.store.outputs import Slot
from ...artifacts.store.results import EstimateRecord
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.spaces import space_to_json
from ...rl_core.estimation.config import Estimate, EstimateConfig
from ..settings.promotion_config import PromotionConfig
from ..terminal.monitor import like_a_stage
from .estimates import estimated_gap
from .named_columns import ByName, mismatches
from .paired_test import least_gain_wanted

WAY_ON = "The champion stays. To replace it untested, set the alias in MLflow."


def check_columns(candidate: str, champion: str, workspace: Workspace) -> None:
    """The candidate's columns and categories are those of its logs."""
    legends = []
    for uri in (champion, candidate):
        with policy_folder(uri, workspace) as folder:
            legends.append(read_description(folder).get("legend"))
    if found := list(mismatches(*legends)):
        raise InputError(
            f"The champion, {champion}, cannot act in the logs of {candidate}: "
            f"{'; '.join(found[:5])}. {WAY_ON}"
        )


def estimate_like(
    candidate: EstimateRecord, uri: str, workspace: Workspace, trust: bool, monitor: Monitor
) -> Estimate:
    """Another model's estimate, from the candidate's demos and with its settings."""
    from ...artifacts.datasets.reader import open_dataset
    from ...rl_core.estimation.rollouts import estimate_return
    from ...rl_core.nets.codec import make_codec
    from ...rl_core.training.randomness import torch_threads

    output = Slot(workspace, "demos", candidate["demos_key"]).usable()
    if output is None or output.ref.digest != candidate["demos_digest"]:
        raise InputError(
            f"{uri} must be estimated from the candidate's demos, which {workspace.root} does not "
            "hold. Run the candidate's experiment here first."
        )
    demos = open_dataset(output.path)
    with like_a_stage(uri, monitor), torch_threads(1):
        policy = load_policy(uri, workspace=workspace.root, trust=trust)
        if demos.legend and getattr(policy, "legend", None) != demos.legend:
            policy = ByName(policy, demos.legend, demos.observation_space)
        sees_alike = space_to_json(policy.observation_space) == space_to_json(
            demos.observation_space
        )
        ours, theirs = (
            (type(s), make_codec(s).size) for s in (policy.action_space, demos.action_space)
        )
        if not sees_alike or ours != theirs:
            raise InputError(
                f"{uri} has other observations or actions than the candidate's demos, so the two "
                f"cannot be compared. {WAY_ON}"
            )
        config = EstimateConfig(**candidate["settings"])
        return estimate_return(policy, demos.table(), config, monitor)


def judge_estimates(
    candidate: Estimate, champion: Estimate, config: PromotionConfig
) -> tuple[bool, str]:
    # The lower end of this two-sided interval is the one-sided bound.
    gap = estimated_gap([candidate], [champion], 2 * config.confidence - 1)
    margin = least_gain_wanted(champion["value"], config)
    bound = f"at least {gap.low:.4g} with {100 * config.confidence:g}% confidence"
    if not gap.trusted:
        straying = max(candidate["straying"], champion["straying"])
        why = f"cannot tell, as one of them strays from the logs in {straying:.0%} of steps"
    elif gap.mean <= 0:
        why = "no gain"
    elif gap.low <= 0:
        why = f"cannot tell whether the gain of {gap.mean:.4g} is real ({bound})"
    else:
        side = "is below" if gap.mean < margin else "meets"
        why = f"a gain of {gap.mean:.4g} ({bound}), which {side} the margin of {margin:.4g}"
    values = f"{candidate['value']:.4g} against {champion['value']:.4g}"
    reason = f"Nothing was played. Its return is estimated from the logs at {values}: {why}."
    return gap.better and gap.mean >= margin, reason
