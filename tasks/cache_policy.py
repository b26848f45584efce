"""Prefect's cache, keyed by our stage keys and backed by our outputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect.cache_policies import CachePolicy
from prefect.context import TaskRunContext
from prefect.results import ResultRecord  # pyright: ignore[reportPrivateImportUsage]

from ..artifacts.store.outputs import Slot
from ..artifacts.store.workspace import Workspace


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
        if (
            output is None
            or output.manifest["failure"]
            or not _readable(record, output.manifest["id"])
        ):
            record.unlink(missing_ok=True)
        return slot.key


def _readable(record: Path, computation: str) -> bool:
    try:
        return ResultRecord.deserialize(record.read_bytes()).result["computation"] == computation
    except Exception:  # absent, or damaged in any of the ways that Prefect's parsers report
        return False
