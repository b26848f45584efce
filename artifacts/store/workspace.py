"""The folder that holds stage outputs, MLflow's database and Prefect's state."""

import contextlib
import os
import re
import stat
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from filelock import BaseFileLock, FileLock, Timeout

from ...rl_core.base.errors import StageError
from .files import disk_faults

_TELEMETRY_OFF = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
_umask_lock = threading.Lock()  # the umask can be read only by setting it


def turn_telemetry_off() -> None:
    """Call before importing MLflow or Prefect. A variable that the user has set wins."""
    mlflow = os.environ.get("MLFLOW_DISABLE_TELEMETRY", "").lower()
    prefect = os.environ.get("PREFECT_SERVER_ANALYTICS_ENABLED", "").lower()
    opted_in = mlflow == "false" or prefect in ("true", "1")
    for name, value in _TELEMETRY_OFF.items():
        if not (opted_in and name == "DO_NOT_TRACK"):  # it would overrule them
            os.environ.setdefault(name, value)


def slug(text: str) -> str:
    """A form of the user's text that is safe as a file name, in a URI and in an MLflow query."""
    return re.sub(r"[^\w.-]+", "-", text).strip("-.") or "unnamed"


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def find(cls, path: str | os.PathLike[str] | None = None) -> "Workspace":
        """The given folder, else DEMOFLOW_WORKSPACE, else ./.demoflow. Creates nothing."""
        chosen = path or os.environ.get("DEMOFLOW_WORKSPACE") or ".demoflow"
        return cls(Path(chosen).expanduser().resolve())

    def create(self) -> None:
        try:
            self._make_root()
            self.share()
            for folder in filter(Path.is_dir, (self.root, self.root / "locks", self.stages)):
                with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                    probe.write(b"\0")
            if not (ignore := self.root / ".gitignore").exists() and self.root.name == ".demoflow":
                ignore.write_text("*\n")
        except OSError as error:
            message = f"Cannot write to the workspace {self.root}: {error.strerror}."
            if isinstance(error, PermissionError) and self._is_anothers():
                message += f" To share it, its owner runs: chmod -R g+rwX {quote(str(self.root))}"
            raise StageError(message) from error

    def _make_root(self) -> None:
        """In a folder that a group shares, it is shared too. A sticky one, like /tmp, is not so."""
        if not self.root.is_dir():
            self.root.mkdir(parents=True, exist_ok=True)
            if self.root.parent.stat().st_mode & (stat.S_IWGRP | stat.S_ISVTX) == stat.S_IWGRP:
                with contextlib.suppress(PermissionError):  # another user was quicker
                    self.root.chmod(self.root.stat().st_mode | stat.S_IRWXG)

    def _is_anothers(self) -> bool:
        places = (self.root, self.root / "locks", self.stages)
        return any(os.path.isdir(p) and p.stat().st_uid != os.geteuid() for p in places)

    def lock(self, name: str) -> BaseFileLock:
        """An OS lock, so it is free again as soon as its holder dies."""
        mode = 0o664 if self.share() else 0o644
        with disk_faults():
            (self.root / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / "locks" / f"{name}.lock", mode=mode)

    def is_locked(self, name: str) -> bool:
        with contextlib.suppress(Timeout), self.lock(name).acquire(timeout=0):
            return False
        return True

    def share(self) -> bool:
        """If its folder is group-writable, all that is made in it from now on will be too.

        That takes the process's umask, as MLflow, Prefect and Zarr make files of their own.
        """
        if not (self.root.is_dir() and self.root.stat().st_mode & stat.S_IWGRP):
            return False
        with _umask_lock:
            os.umask(os.umask(0o007) & ~0o070)
        # SQLite and Prefect choose their own modes.
        databases = (*self.root.glob("mlflow.db*"), *self.prefect_home.glob("prefect.db*"))
        for path in (self.root, self.prefect_home, *databases):
            with contextlib.suppress(OSError):  # absent, or another user's
                # What is made in a set-group-id folder belongs to that folder's group.
                wanted = stat.S_IRWXG | stat.S_ISGID if path.is_dir() else 0o060
                if (mode := path.stat().st_mode) & wanted != wanted:
                    path.chmod(stat.S_IMODE(mode) | wanted)
        return True

    @property
    def hashes(self) -> Path:
        return self.root / "hashes"

    @property
    def stages(self) -> Path:
        return self.root / "stages"

    @property
    def frames(self) -> Path:
        return self.root / "frames"

    @property
    def prefect_home(self) -> Path:
        return self.root / "prefect"

    @property
    def mlflow_database(self) -> Path:
        return self.root / "mlflow.db"

    @property
    def mlflow_artifacts(self) -> Path:
        return self.root / "mlartifacts"
