"""Film episodes in another process, as a renderer that finds no display may abort its own."""

import contextlib
import ctypes.util
import os
import sys
from collections.abc import Callable, Sequence

from ...rl_core.base.monitor import Monitor, warnings_to
from ...rl_core.base.policy import Policy
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.groups import Child, end_children, pipe_to_parent
from ...rl_core.rollout.filming import Film, film

TO_INSTALL = (
    "With no display, MuJoCo needs OSMesa (on Debian, `apt install libosmesa6`), and most other "
    "renderers need `xvfb-run` before the command."
)


class FilmProcess:
    """Started for the first episode. Once it has died, no more are tried."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._death: str | None = None

    def close(self) -> None:
        end_children([self._child] if self._child else [])

    def film(
        self,
        env: EnvConfig,
        load: Callable[[], Policy],
        seed: int,
        instructions: Sequence[str] = (),
    ) -> Film:
        """A film with no rewards could not be run at all."""
        if self._death is None:
            self._child = child = self._child or Child.start(__name__)
            with contextlib.suppress(EOFError, OSError):
                child.pipe.send((os.getcwd(), env, load, seed, instructions))
                return child.pipe.recv()
            end_children([child])
            self._death = f"its renderer ended the process with {child.exit_cause()}"
        return Film(problem=self._death)


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def render_offscreen() -> None:
    """Call before a simulator is imported."""
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # pygame must not look for a screen
        os.environ.setdefault(name, "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if not has_display():  # MuJoCo's default needs one. OSMesa needs no driver either
        for library in filter(ctypes.util.find_library, ("OSMesa", "EGL")):
            os.environ.setdefault("MUJOCO_GL", library.lower())


def serve() -> None:
    pipe = pipe_to_parent()
    os.environ["OMP_NUM_THREADS"] = "1"  # as in a run, so that returns repeat
    render_offscreen()
    with contextlib.suppress(EOFError, ConnectionError), warnings_to(Monitor()):
        while True:
            folder, env, load, seed, instructions = pipe.recv()
            os.chdir(folder)
            try:
                result = film(env, load(), seed, instructions)
            except Exception as error:  # the report meets it again, unless rendering caused it
                result = Film(problem=str(error).strip()[:200] or type(error).__name__)
            pipe.send(result)
    os._exit(0)  # a renderer may crash as it is torn down
