"""Choose a source's reader, and turn whatever goes wrong in it into one message."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from ....rl_core.base.errors import DamagedError, DemoflowError, InputError
from .d3rlpy import read_d3rlpy
from .d4rl import read_d4rl
from .di_engine import read_di_engine
from .diffusion_policy import read_diffusion_policy
from .dqn_replay import read_dqn_replay
from .layouts import KNOWN, layout_of, minari_folder, replay_folder
from .minari import read_minari, read_minari_hdf5
from .npz import read_npz
from .own import read_own
from .source import Request, Source


@contextmanager
def blaming(path: Path, episode: int | None = None) -> Iterator[None]:
    """Name the source. Libraries report a damaged file with exceptions of every kind."""
    try:
        yield
    except DemoflowError as error:
        raise type(error)(f"Cannot import {path}. {error}") from error
    except PermissionError:
        raise
    except Exception as error:
        where = "" if episode is None else f" at or after episode {episode}"
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error) or repr(error)
        raise DamagedError(
            f"Cannot import {path}. It is cut short or damaged{where}: {cause[:300].rstrip('.')}."
        ) from error


def open_source(path: Path, request: Request) -> Source:
    layout = layout_of(path)
    with blaming(path):
        match layout:
            case "demoflow":
                return read_own(path, request)
            case "minari":
                return read_minari(minari_folder(path) or path, request)
            case "diffusion-policy":
                return read_diffusion_policy(path, request)
            case "dqn-replay":
                return read_dqn_replay(replay_folder(path) or path, request)
            case "npz":
                return read_npz(path, request)
            case "hdf5":
                return _read_hdf5(request.files.enter_context(h5py.File(path, "r")), request)


def _read_hdf5(file: h5py.File, request: Request) -> Source:
    if "episode_0" in file:
        return read_minari_hdf5(file, request, None)
    if "num_episodes" in file or "actions_0" in file:
        return read_d3rlpy(file)
    if "obs" in file and ("next_obs" in file or "done" in file):
        return read_di_engine(file, request)
    if "observations" in file and ("terminals" in file or "timeouts" in file):
        return read_d4rl(file, request)
    names = ", ".join(sorted(map(str, file))[:20]) or "nothing"
    raise InputError(f"It is an HDF5 file in no known format: it holds {names}. {KNOWN}")
