"""A policy's datasets and init, as MLflow records them."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..store.outputs import Output
from ..store.results import Input, datasets_of

if TYPE_CHECKING:
    from mlflow.entities import DatasetInput

    from ..datasets.reader import Dataset


def mlflow_digest(digest: str) -> str:
    return digest[:32]  # MLflow allows 36 characters


def dataset_in(output: Output) -> "Dataset":
    from ..datasets.reader import open_dataset  # which imports Zarr

    return open_dataset(output.path)


def dataset_input(edge: Input, output: Output) -> "DatasetInput":
    from mlflow.entities import Dataset, DatasetInput, InputTag

    schema = dataset_in(output).schema
    columns = [  # the form that MLflow's pages can show
        {"name": name, "type": f"{part.kind} ({part.dtype})"}
        for part in (*schema.observations, *schema.actions)
        for name in part.names or [part.name]
    ]
    dataset = Dataset(
        edge["name"],
        mlflow_digest(edge["digest"]),
        source_type="local",
        source=json.dumps({"uri": output.path.as_uri()}),
        schema=json.dumps({"mlflow_colspec": columns} | schema.to_json()),
        profile=json.dumps(output.metrics),
    )
    tags = {"mlflow.data.context": "evaluation"}
    if "share" in edge:
        tags = {"mlflow.data.context": "training", "share": f"{edge['share']:.4g}"}
    return DatasetInput(dataset, [InputTag(*tag) for tag in tags.items()])


def lineage_tags(stages: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """For a version. `stages` are its policy's, and then all that it stands on."""
    uris = {stage["name"]: stage["model_uri"] for stage in stages}
    datasets = datasets_of(stages[0]["made_from"])
    tags = {
        "datasets": ", ".join(f"{e['name']}={e.get('share'):.4g}" for e in datasets),
        "dataset_digest": " ".join(edge["digest"] for edge in datasets),
        # Not each task's, which would pass the limit of a tag. They are in lineage.json.
        "expert_digest": " ".join(s["digest"] for s in stages[1:] if s["name"] == "expert"),
    }
    for edge in stages[0]["made_from"]:
        if edge["role"] == "init":
            tags |= {"init": uris.get(edge["name"]) or edge["name"], "init_digest": edge["digest"]}
    return {name: value for name, value in tags.items() if value}
