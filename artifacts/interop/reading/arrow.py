"""Arrow's columns as NumPy arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....rl_core.base.errors import DamagedError, InputError


def is_list(kind: pa.DataType) -> bool:
    types = pa.types
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def is_numeric(kind: Any) -> bool:
    """Numbers, or lists of them to any depth."""
    kind = getattr(kind, "storage_type", kind)
    if is_list(kind):
        return is_numeric(kind.value_type)
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def to_numpy(name: str, values: Any) -> np.ndarray:
    """Each level of lists becomes an axis."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if not is_numeric(values.type):
        raise InputError(f"{name} holds {values.type}, not numbers.")
    shape = [len(values)]
    while True:
        values = getattr(values, "storage", values)  # of an extension type
        if values.null_count:
            raise DamagedError(f"{name} has a missing value.")
        if not is_list(values.type):
            return values.to_numpy(zero_copy_only=False).reshape(shape)
        lengths = np.unique(pc.call_function("list_value_length", [values]))
        if len(lengths) > 1:
            raise DamagedError(f"{name} has rows of {lengths[0]} values and of {lengths[-1]}.")
        shape.append(int(lengths.sum()))
        values = values.flatten()


def is_string(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def to_strings(name: str, values: Any) -> np.ndarray:
    if values.null_count:
        raise DamagedError(f"{name} has a missing value.")
    return np.array(values.to_pylist(), str)
