"""Attribute a read to the user's code, an env, a library or demoflow, by the call stack."""

import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Literal, TypeAlias

from ...rl_core.usercode.libraries import is_installed
from ...rl_core.usercode.sources import IMPORTED_FROM, is_ours

# Of a file. "import", "env" and "expert" are the code that imports, calls envs and calls experts.
Owner: TypeAlias = Literal["user", "library", "python", "import", "env", "expert", "demoflow"]
# "env" and "expert" are installed ones. "thread" has neither the user's code nor ours above it.
Reader: TypeAlias = Literal["user", "env", "expert", "import", "demoflow", "thread"]

_PYTHON = sysconfig.get_path("stdlib")
_ENVIRON_WRAPPERS = ("os", "collections.abc", "posixpath", "pathlib", "pathlib._local")
# These start helper programs or open sockets to find cores, compilers, codecs and fonts, or to
# write logs. None of that is an input of the code that calls them.
_IGNORED_LIBRARIES = {
    *("ctypes", "platform", "uuid", "logging", "distro", "cpuinfo", "psutil"),
    *("torch", "triton", "numba", "joblib", "threadpoolctl", "tqdm", "tensorboard", "debugpy"),
    *("matplotlib", "pygame", "glfw", "OpenGL", "imageio", "imageio_ffmpeg", "moviepy"),
}


@lru_cache(maxsize=2**14)
def owner_of(file: str) -> Owner:
    if file.startswith(("<frozen importlib", f"{IMPORTED_FROM}/rl_core/usercode/")):
        return "import"
    if file.startswith(f"{IMPORTED_FROM}/rl_core/envs/"):
        return "env"
    if file == f"{IMPORTED_FROM}/rl_core/rollout/expert_copies.py":
        return "expert"
    if is_ours(file):
        return "demoflow"
    if file.startswith("<") or (file.startswith(_PYTHON) and "-packages/" not in file):
        return "python"
    return "library" if is_installed(file) else "user"


def stack() -> Iterator[FrameType]:
    """From the innermost frame that is not of this package, outwards."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not module_of(frame).startswith(f"{__package__}."):
            yield frame
        frame = frame.f_back


def reader() -> Reader:
    passed: set[Owner] = set()
    for frame in stack():
        owner = owner_of(frame.f_code.co_filename)
        if owner in ("user", "import"):  # what a library reads as it is imported is its own affair
            return owner
        if owner in ("env", "expert") and "library" in passed:
            return owner
        passed.add(owner)
    return "demoflow" if passed & {"demoflow", "env", "expert"} else "thread"


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def variable_reader() -> FrameType | None:
    return next((frame for frame in stack() if module_of(frame) not in _ENVIRON_WRAPPERS), None)


def inside(owner: Owner) -> bool:
    return any(owner_of(frame.f_code.co_filename) == owner for frame in stack())


def in_ignored_library() -> bool:
    """Whether one of those libraries was called on the way here from the user's code, or ours."""
    for frame in stack():
        if owner_of(frame.f_code.co_filename) not in ("python", "library"):
            break
        module = module_of(frame)
        if module.partition(".")[0] in _IGNORED_LIBRARIES or module.endswith(".resource_tracker"):
            return True
    return False


def in_glob() -> bool:
    """A glob looks at every name in a folder, but its result holds only those that match."""
    codes = (frame.f_code for frame in stack())
    return any(
        owner_of(code.co_filename) == "python"
        and (code.co_filename.endswith("/glob.py") or code.co_name in ("glob", "rglob"))
        for code in codes
    )
