"""Demos' observations kept on a GPU, so that only indices and small columns travel there."""

import numpy as np
import torch
from torch import Tensor

from ..base.episode import EpisodeTable, StackedFrames
from ..base.packing import Packer
from ..base.spaces import Leaf, TreePath, is_image, is_text, leaf_at, leaves

MEMORY_SHARE = 0.5  # of what the GPU has free. The rest is for the network's work
PIECE_BYTES = 2**25  # sent at a time, as the column may not fit the host's memory


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued."""
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def free_bytes(device: torch.device) -> int:
    """0 for a device that shares the host's memory, where a second copy would gain nothing."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def resident_if_it_fits(table: EpisodeTable, device: torch.device) -> "Resident | None":
    parts = _numeric_parts(table)
    row_bytes = sum(_read(table, path, leaf, np.arange(1)).nbytes for path, leaf in parts)
    fits = row_bytes * int(table.observation_offsets[-1]) <= MEMORY_SHARE * free_bytes(device)
    return Resident(table, device) if fits else None


class Resident:
    """Images stay bytes, and stacks stay single frames."""

    def __init__(self, table: EpisodeTable, device: torch.device) -> None:
        self.table, self.device = table, device
        self.columns = {p: self._upload(p, leaf) for p, leaf in _numeric_parts(table)}

    def pack_rows(self, packer: Packer, rows: np.ndarray) -> Tensor:  # [B] -> [B, size]
        """What `packer.pack_rows` gives on the host."""
        dtype = torch.uint8 if packer.dtype == np.uint8 else torch.float32
        parts = [self._take(part.path, rows).to(dtype) for part in packer.parts]
        if not parts:
            return torch.zeros(len(rows), 0, dtype=dtype, device=self.device)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _take(self, path: TreePath, rows: np.ndarray) -> Tensor:
        column = leaf_at(self.table.observations, path)
        wanted = column.frames_of(rows).ravel() if isinstance(column, StackedFrames) else rows
        values = self.columns[path]
        size = values.shape[1] * (len(column.back) if isinstance(column, StackedFrames) else 1)
        return values.index_select(0, send(wanted, self.device)).view(len(rows), size)

    def _upload(self, path: TreePath, leaf: Leaf) -> Tensor:
        count = int(self.table.observation_offsets[-1])
        first = _read(self.table, path, leaf, np.arange(1))
        column = torch.from_numpy(first).to(self.device).new_empty(count, first.shape[1])
        together = max(1, PIECE_BYTES // max(1, first.nbytes))
        for start in range(0, count, together):
            piece = _read(self.table, path, leaf, np.arange(start, min(start + together, count)))
            column[start : start + len(piece)] = torch.from_numpy(piece)
        return column


def _numeric_parts(table: EpisodeTable) -> list[tuple[TreePath, Leaf]]:
    return [(path, leaf) for path, leaf in leaves(table.observation_space) if not is_text(leaf)]


def _read(table: EpisodeTable, path: TreePath, leaf: Leaf, rows: np.ndarray) -> np.ndarray:
    column = leaf_at(table.observations, path)
    values = (column.frames if isinstance(column, StackedFrames) else column)[rows]
    dtype = np.uint8 if is_image(leaf) else np.float32
    return values.astype(dtype, copy=False).reshape(len(rows), -1)
