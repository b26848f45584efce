"""A full disk makes servers and libraries fail in many ways. It gets one message."""

import errno
import re
import shutil

from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# How they read once they have come from a worker or a server, as text.
NO_ROOM_WORDS = re.compile("disk is full|no space left on device|disk quota exceeded", re.I)
NEARLY_FULL_BYTES = 2**20  # a write that failed may have given back what it took


def full_disk_message(error: BaseException, workspace: Workspace) -> str | None:
    """None unless the workspace's disk is why `error` came."""
    if isinstance(error, InputError):
        return None
    place = next(folder for folder in (workspace.root, *workspace.root.parents) if folder.exists())
    is_full = shutil.disk_usage(place).free < NEARLY_FULL_BYTES
    cause: BaseException | None = error
    while cause and not is_full:
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            return None if cause is error else f"The disk is full: {cause.filename or place}."
        # One stage's own message says more.
        is_full = len(NO_ROOM_WORDS.findall(str(cause))) > (cause is error)
        cause = cause.__cause__ or cause.__context__
    if not is_full:
        return None
    return (
        f"The disk is full where the workspace {workspace.root} is. Finished stages are kept. "
        "Free some space (`demoflow gc` can), and run the command again."
    )
