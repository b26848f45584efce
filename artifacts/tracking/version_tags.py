"""A version's tags. MLflow lists every one beside its version, so only a few are tags of their own.

The rest are packed as JSON into two: one that registration writes, and one that promotion does,
each under its own lock. Earlier releases packed none, and their versions read the same way.
"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

SHOWN = {"score", "algo", "seed", "datasets", "digest", "promotion", "trials"}
RECORD, DECISIONS = "demoflow", "demoflow.decisions"


def tags_of(version: "ModelVersion") -> dict[str, str]:
    packs = (json.loads(version.tags.get(name, "{}")) for name in (RECORD, DECISIONS))
    return {name: value for tags in (*packs, version.tags) for name, value in tags.items()}


def packed(tags: Mapping[str, Any], stored: Mapping[str, str]) -> dict[str, str | None]:
    """The changes to the `stored` tags that set these. None takes a tag away."""
    changes: dict[str, str | None] = {}
    for name, value in tags.items():
        text = None if value is None else str(value)
        if name in SHOWN:
            changes[name] = text
            continue
        pack = DECISIONS if name.startswith("promotion.") else RECORD
        contents = json.loads(changes.get(pack) or stored.get(pack, "{}")) | {name: text}
        contents = {key: each for key, each in contents.items() if each is not None}
        changes[pack] = json.dumps(contents, sort_keys=True, ensure_ascii=False)
        changes[name] = None  # after its pack, so that a kill loses nothing
    return {name: text for name, text in changes.items() if stored.get(name) != text}


def set_tags(client: "MlflowClient", version: "ModelVersion", tags: Mapping[str, Any]) -> None:
    stored = client.get_model_version(version.name, version.version).tags
    for name, text in packed(tags, stored).items():
        if text is None:
            client.delete_model_version_tag(version.name, version.version, name)
        else:
            client.set_model_version_tag(version.name, version.version, name, text)
