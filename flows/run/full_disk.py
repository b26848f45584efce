"""A full disk makes servers and libraries fail in many ways. It gets one message."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.failures import causes
from ...rl_core.base.errors import InputError, StageError

NEARLY_FULL_BYTES = 2**20  # a write that failed may have given back what it took


@contextmanager
def explaining_a_full_disk(workspace: Workspace, *spared: type[Exception]) -> Iterator[None]:
    """Errors of the `spared` types are left as they are."""
    try:
        yield
    except (InputError, *spared):
        raise
    except Exception as error:
        place = next(path for path in (workspace.root, *workspace.root.parents) if path.exists())
        codes = [getattr(cause, "sqlite_errorcode", None) for cause in causes(error)]
        if sqlite3.SQLITE_FULL in codes or shutil.disk_usage(place).free < NEARLY_FULL_BYTES:
            raise StageError(
                f"The disk is full where the workspace {workspace.root} is. Finished stages are "
                "kept. Free some space (`demoflow gc` can), and run the command again."
            ) from error
        raise
