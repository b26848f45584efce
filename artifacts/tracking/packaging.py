"""A stored policy as an MLflow model, with its schema, a signature and an input example."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd
from gymnasium import Space
from mlflow import types
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import Array

from ...rl_core.base.schema import Part, Schema
from ...rl_core.base.spaces import Tree, TreePath, bounds, build_tree, map_tree, text_paths
from ..policies.description import (
    Description,
    copy_policy,
    has_sentence_model,
    read_description,
    schema_in,
    text_inputs,
)
from ..policies.frames import has_names, json_keys, task_column, to_columns
from .mlflow_adapter import without_checking_requirements

LOADER = "demoflow.artifacts.pyfunc"
# Not demoflow itself: it is on no package index, where the name could be anyone's.
REQUIREMENTS = ("mlflow", "torch", "gymnasium", "numpy", "safetensors")
MAX_EXAMPLE_VALUES = 10_000  # an image would be megabytes of JSON


def write_model(folder: Path, policy: Path, acting: Mapping[str, Any], model_id: str) -> None:
    """The model holds its own copy of the policy, so it outlives the stage's output."""
    description = read_description(policy)
    schema, signature, example = schema_in(description), None, None
    if (episode := description.get("episode")) is not None:  # earlier releases did not say
        signature, example = _signature(schema, episode), _example(schema, episode, description)
    required = (*REQUIREMENTS, *(["sentence-transformers"] * has_sentence_model(description)))
    with tempfile.TemporaryDirectory() as scratch, without_checking_requirements():
        copy_policy(policy, Path(scratch) / "policy", acting)
        mlflow.pyfunc.save_model(
            folder,
            loader_module=LOADER,
            data_path=str(Path(scratch) / "policy"),
            mlflow_model=Model(model_id=model_id, signature=signature),
            input_example=example,  # type: ignore[arg-type]
            pip_requirements=[f"{name}=={version(name).split('+')[0]}" for name in required],
            # Or it would copy the working folder's uv.lock and pyproject.toml, with any passwords.
            uv_project_path=scratch,
            metadata={"demoflow_version": version("demoflow"), "schema": schema.to_json()},
        )


def _signature(schema: Schema, episode: Sequence[str]) -> ModelSignature | None:
    """The columns that `predict` gives. Those that it takes are in the example and the metadata.

    MLflow enforces any signature of inputs, even one of optional columns of any type. It would drop
    arrays, other letter cases and a joint too many before the model could take or refuse them.
    """
    if not has_names(schema.observations) or "rewards" in episode:  # it gives arrays
        return None
    actions, specs = _row(schema.actions, schema.action_space, {}), []
    for name, cells in to_columns(schema.actions, actions).items():
        kind = types.DataType[{"U": "string", "f": "double"}.get(cells.dtype.kind, "long")]
        for _ in cells.shape[1:]:
            kind = Array(kind)
        specs.append(types.ColSpec(kind, name))
    return ModelSignature(outputs=types.Schema(specs))


def _example(schema: Schema, episode: Sequence[str], description: Description) -> Any:
    parts = schema.observations
    if sum(math.prod(part.shape) for part in parts) > MAX_EXAMPLE_VALUES:
        return None
    texts = {
        None if each["part"] is None else tuple(each["part"]): each["sentences"][0]
        for each in text_inputs(description)
    }
    row = _row(parts, schema.observation_space, texts)
    task = {task_column(parts): texts[None]} if None in texts else {}
    if not has_names(parts):
        observations = json_keys(map_tree(np.ndarray.tolist, row))
        return {"observations": observations, **task} if episode or task else observations
    frame = pd.DataFrame({name: cells.tolist() for name, cells in to_columns(parts, row).items()})
    return (
        {"observations": frame.to_dict("records"), **task}
        if "rewards" in episode
        else frame.assign(**task)
    )


def _row(parts: Sequence[Part], space: Space, texts: Mapping[TreePath | None, str]) -> Tree:
    """A batch of one: zeros where the bounds allow, a mask that allows all, and known text."""
    values = {
        part.path: np.clip(part.kind == "mask", *bounds(part.space)).astype(part.dtype)[None]
        for part in parts
        if part.kind != "text"
    }
    values |= {path: np.array([texts.get(path, "")]) for path in text_paths(space)}
    return build_tree(space, values.__getitem__)
