"""Prefect's cache, keyed by our stage keys and backed by our outputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect.cache_policies import CachePolicy
from prefect.context import TaskRunContext

from ..artifacts.store.outputs import Output, Slot
from ..artifacts.store.workspace import Workspace
from .prefect_adapter import stored_result


def record_folder(workspace: Workspace) -> Path:
    return workspace.prefect_home / "results"


@dataclass
class StageKey(CachePolicy):
    """Prefect takes any record for a hit, so a record without a whole output is removed first."""

    def compute_key(
        self,
        task_ctx: TaskRunContext,
        inputs: dict[str, Any],
        flow_parameters: dict[str, Any],
        **kwargs: Any,
    ) -> str:
        slot: Slot = inputs["request"].slot
        record = record_folder(slot.workspace) / slot.key
        output = slot.usable()
        if output is None or output.manifest["failure"] or not _names(record, output):
            record.unlink(missing_ok=True)
        return slot.key


def _names(record: Path, output: Output) -> bool:
    result = stored_result(record)
    made = output.manifest["id"], output.ref.key
    return isinstance(result, dict) and (result.get("computation"), result.get("key")) == made
