"""Which registered model a policy's versions belong to."""

from typing import TYPE_CHECKING

from ...rl_core.base.errors import StageError
from ..store.files import hash_json
from ..store.workspace import slug
from .version_tags import tags_of

if TYPE_CHECKING:
    from mlflow import MlflowClient


def claim_model(client: "MlflowClient", experiment: str, policy: str) -> str:
    """`EXPERIMENT-POLICY`, which is made if need be. If that is another policy's, as with `a` and
    `b-c` after `a-b` and `c`, it gets a suffix: neither may be promoted over the other.
    """
    from mlflow.exceptions import MlflowException

    owner, name = {"experiment": experiment, "policy": policy}, slug(f"{experiment}-{policy}")
    suffixed = f"{name}-{hash_json(owner)[:6]}"
    for candidate in (name, suffixed):
        if not (found := client.search_registered_models(f"name = '{candidate}'")):
            try:
                return client.create_registered_model(candidate, owner).name
            except MlflowException as error:  # another workspace may have been quicker
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        tags = (found[0] if found else client.get_registered_model(candidate)).tags
        if owner.items() <= tags.items():
            return candidate
        if "policy" not in tags and not _was_made_by_another(client, candidate, policy):
            for key, value in owner.items():
                client.set_registered_model_tag(candidate, key, value)
            return candidate
    raise StageError(f"The registered models {name} and {suffixed} belong to other policies.")


def _was_made_by_another(client: "MlflowClient", name: str, policy: str) -> bool:
    """Earlier releases named no owner, but called each logged model after its policy."""
    from mlflow.exceptions import MlflowException

    for version in client.search_model_versions(f"name = '{name}'", 1, ["version_number ASC"]):
        try:
            model = client.get_logged_model(tags_of(version)["model_id"])
        except KeyError:  # not ours
            return False
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        maker = model.name.partition(" (")[0]
        return maker != policy and name.endswith(f"-{maker}")
    return False
