"""Read Stable-Baselines3's `vecnormalize.pkl`, and the arrays in its zips, running no pickle.

Whatever a pickle names is replaced by a record of its arguments, so nothing of its choosing is
imported or called. The arrays are then rebuilt from their bytes.
"""

import base64
import io
import pickle
import pickletools
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from ....rl_core.base.errors import DamagedError, InputError

PACKAGES = ("stable_baselines3", "gym", "gymnasium", "numpy", "collections")
PLAIN = ("set", "frozenset", "bytearray", "object", "_reconstructor", "encode")


class _Record:
    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments, record.state = arguments, None
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Of an OrderedDict, which only the parts that are not read have."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in PACKAGES and name not in PLAIN:
            raise InputError(
                f"Its statistics name {module}.{name}, no part of a plain VecNormalize."
            )
        return type("Record", (_Record,), {"name": name})


def read_statistics(path: Path) -> dict[str | None, tuple[np.ndarray, np.ndarray, float]]:
    """The mean, deviation and clip for each key of a Dict observation, or for None: the whole."""
    found = {}
    try:
        state = _records(path.read_bytes()).state
        running = state["obs_rms"] if state["norm_obs"] else {}
        epsilon, clip = float(_array(state["epsilon"])), float(_array(state["clip_obs"]))
        for key, moments in running.items() if isinstance(running, dict) else [(None, running)]:
            mean, variance = _array(moments.state["mean"]), _array(moments.state["var"]) + epsilon
            if not (np.isfinite(mean + variance).all() and (variance > 0).all() and clip > 0):
                raise ValueError("it holds NaN, or a variance that is not positive")
            found[key] = mean, np.sqrt(variance), clip
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DamagedError(f"{path} is damaged, or is not a saved VecNormalize: {error}") from error
    return found


def read_array(field: Any) -> np.ndarray | None:
    """A pickled array in a zip's `data`, or None if it is not one."""
    try:
        return _stored_array(_records(base64.b64decode(field[":serialized:"])))
    except Exception:  # a damaged pickle can raise nearly anything
        return None


def _records(data: bytes) -> Any:
    # The unpickler allocates by the sizes and slots that it is told. This pass checks them.
    for operation, argument, _ in pickletools.genops(data):
        if operation.name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError("a slot is out of range")
    return _Unpickler(io.BytesIO(data)).load()


def _array(value: Any) -> np.ndarray:
    return np.asarray(value if isinstance(value, int | float) else _stored_array(value), np.float64)


def _stored_array(value: Any) -> np.ndarray:
    """From the record of one of NumPy's three ways to pickle numbers."""
    if value.name == "scalar":
        (dtype, data), shape, order = value.arguments, (), "C"
    elif value.name == "_frombuffer":
        data, dtype, shape, order = value.arguments
    else:
        _, shape, dtype, fortran, data = value.state
        order = "F" if fortran else "C"
    if isinstance(data, _Record):  # protocol 2 writes bytes as text
        data = data.arguments[0].encode("latin1")
    if dtype.arguments[0] not in ("f2", "f4", "f8", "i4", "i8"):
        raise ValueError("an array does not hold numbers")
    numbers = np.frombuffer(data, np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1]))
    return numbers.reshape(shape, order="F" if order == "F" else "C")
