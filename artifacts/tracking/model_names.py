"""Which registered model a policy's versions belong to."""

import json
from typing import TYPE_CHECKING

from ..store.files import hash_json
from ..store.workspace import slug
from .version_tags import tags_of

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion


def owner_tag(experiment: str, policy: str) -> dict[str, str]:
    """For a version. A tag on the model itself would push its versions off the screen."""
    return {"owner": json.dumps([experiment, policy], ensure_ascii=False)}


def model_name(client: "MlflowClient", experiment: str, policy: str) -> str:
    """`EXPERIMENT-POLICY`. If that is another policy's, as with `a` and `b-c` after `a-b` and `c`,
    it gets a suffix: neither may be promoted over the other.
    """
    name = slug(f"{experiment}-{policy}")
    suffixed = f"{name}-{hash_json([experiment, policy])[:6]}"
    if client.search_model_versions(f"name = '{suffixed}'", 1):
        return suffixed
    newest = client.search_model_versions(f"name = '{name}'", 1, ["version_number DESC"])
    return suffixed if newest and _is_anothers(client, newest[0], experiment, policy) else name


def _is_anothers(
    client: "MlflowClient", version: "ModelVersion", experiment: str, policy: str
) -> bool:
    from mlflow.exceptions import MlflowException

    if "owner" in (tags := tags_of(version)):
        return json.loads(tags["owner"]) != [experiment, policy]
    if "model_id" not in tags:  # not ours
        return False
    try:  # Earlier releases named no owner, but called each logged model after its policy.
        maker = client.get_logged_model(tags["model_id"]).name.partition(" (")[0]
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
    return maker != policy and version.name.endswith(f"-{maker}")
