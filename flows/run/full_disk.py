"""A full disk makes servers and libraries fail in many ways. It gets one message."""

import errno
import shutil
import sqlite3

from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.failures import causes
from ...rl_core.base.errors import InputError

NEARLY_FULL_BYTES = 2**20  # a write that failed may have given back what it took


def full_disk_message(error: BaseException, workspace: Workspace) -> str | None:
    """None unless a full disk is why `error` came."""
    if isinstance(error, InputError):
        return None
    place = next(folder for folder in (workspace.root, *workspace.root.parents) if folder.exists())
    codes = [getattr(cause, "sqlite_errorcode", None) for cause in causes(error)]
    if sqlite3.SQLITE_FULL in codes or shutil.disk_usage(place).free < NEARLY_FULL_BYTES:
        return (
            f"The disk is full where the workspace {workspace.root} is. Finished stages are kept. "
            "Free some space (`demoflow gc` can), and run the command again."
        )
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"The disk is full: {cause.filename}." if cause.filename else "The disk is full."
    return None
