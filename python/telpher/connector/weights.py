"""Fingerprints a model or an adapter by the contents of its files."""

import fcntl
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from huggingface_hub import try_to_load_from_cache

from .log import logger

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_BESIDE_WEIGHTS = ("config.json", "params.json", ".index.json", ".py")
_TRAINERS_FILES = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth")
_HUB_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "params.json",
    "pytorch_model.bin",
    "adapter_config.json",
)


C = TypeVar("C", bound="Files")


class UnprovableError(Exception):
    """The engine can run, but its weights cannot be shown to be those of another."""


def unreadable_weights(model: str, cause: Exception) -> ValueError:
    return ValueError(
        f"Telpher cannot fingerprint the weights of {model}: {cause}. "
        "Set its 'weights' to a string that changes whenever they do"
    )


def unless_in_doubt(weights: str, doubts: Iterable[str], instance: str) -> str:
    """Returns an identity's weights. With any worker's doubts, they are those of this instance alone."""
    if not (causes := list(dict.fromkeys(doubts))):
        return weights
    logger.warning("Telpher shares nothing with other engines, since %s", ", and ".join(causes))
    return f"unknown {instance}"


@dataclass(frozen=True)
class _File:
    name: str
    device: int
    inode: int
    size: int
    modified_ns: int
    # Unlike the time of modification, no copying tool can set this one.
    changed_ns: int


@dataclass(frozen=True)
class Files(ABC):
    """The state of a set of weights' files. Two are equal if no file has been touched in between."""

    folder: Path
    files: tuple[_File, ...]
    from_hub: bool

    @staticmethod
    @abstractmethod
    def uses_modelscope() -> bool: ...

    @staticmethod
    @abstractmethod
    def memo_folder() -> Path:
        """Is where fingerprints are kept."""

    @classmethod
    def find(
        cls: type[C],
        name: str,
        revision: str | None = None,
        hub_cache: str | None = None,
        subfolder: str = "",
        patterns: Sequence[str] = (),
    ) -> C:
        """Takes a path, or a repository that has been downloaded. Raises OSError or ValueError without weights.

        The files that match a pattern count as well as the usual ones.
        """
        path = Path(name).expanduser().absolute()
        if from_hub := not path.exists():
            if cls.uses_modelscope():
                raise FileNotFoundError(f"{name} is no folder, and ModelScope's cache is not searched")
            found = (try_to_load_from_cache(name, file, hub_cache, revision) for file in _HUB_FILES)
            path = next((Path(file).parent for file in found if isinstance(file, str)), path)
        path /= subfolder
        folder, names = (path.parent, [path.name]) if path.is_file() else (path, _names_in(path, patterns))
        if not any(name.endswith(_WEIGHTS) for name in names):
            raise FileNotFoundError(f"{path} holds no weights")
        return cls(folder, tuple(_describe(folder, name) for name in names), from_hub)

    def check_commit(self, commit: str | None) -> None:
        """Takes the one from which the engine has read the model's configuration."""
        if self.from_hub and commit and self.folder.name != commit:
            raise ValueError(f"the repository moved from {commit} to {self.folder.name} while the engine started")

    def has_several_formats(self) -> bool:
        """Says whether it depends on the loader which of the files are read."""
        names = [file.name for file in self.files if file.name.endswith(_WEIGHTS) and file.name not in _TRAINERS_FILES]
        return len({(Path(name).suffix, name.startswith("consolidated"), "-rank-" in name) for name in names}) > 1

    def changed_since(self, time_ns: int) -> bool:
        """Says whether the path may have led to other bytes at that time. A hub's snapshot never does."""
        if self.from_hub:
            return False
        paths = [self.folder, *(self.folder / file.name for file in self.files)]
        links = [parent for parent in self.folder.parents if parent.is_symlink()]
        times = [path.lstat().st_ctime_ns for path in paths + links] + [file.changed_ns for file in self.files]
        return max(times) >= time_ns

    def fingerprint(self) -> str:
        """Reads every byte, once for each host: the result is kept until a file changes."""
        state = hashlib.sha256(repr(self.files).encode()).hexdigest()
        memo = self.memo_folder() / state
        # A read-only home costs time, and nothing else.
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            with memo.open("a+", errors="replace") as kept:
                fcntl.flock(kept, fcntl.LOCK_EX)
                kept.seek(0)
                if len(digest := kept.read()) != len(state):
                    digest = self._read()
                    kept.truncate(0)
                    kept.write(digest)
                return digest
        return self._read()

    def _read(self) -> str:
        names = [file.name for file in self.files]
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(_hash_file, [self.folder / name for name in names]))
        if self.files != tuple(_describe(self.folder, name) for name in names):
            raise OSError(f"{self.folder} changed while it was read")
        return hashlib.sha256(repr((names, digests)).encode()).hexdigest()


def fingerprint_as_of(path: Path, time_ns: int) -> str:
    """Takes a small file of any kind, or a folder of them. Raises OSError if it may have changed since that time."""
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    digests = [(str(file.relative_to(path)), _hash_file(file)) for file in files]
    links = [parent for parent in path.absolute().parents if parent.is_symlink()]
    states = [one.stat() for one in (path, *files)] + [one.lstat() for one in (path, *files, *links)]
    if max(state.st_ctime_ns for state in states) >= time_ns:
        raise OSError(f"{path} changed while the engine started")
    return repr(digests)


def branch_moved_since(snapshot: Path, revision: str | None, time_ns: int) -> bool:
    """Says whether a revision in the hub's cache may have meant another snapshot at that time."""
    branch = snapshot.parent.with_name("refs") / (revision or "main")
    return len(list(snapshot.parent.iterdir())) > 1 and branch.exists() and branch.stat().st_ctime_ns >= time_ns


def _names_in(folder: Path, patterns: Sequence[str]) -> list[str]:
    names = {path.name for path in folder.iterdir() if path.name.endswith(_WEIGHTS + _BESIDE_WEIGHTS)}
    for index in [name for name in names if name.endswith(".index.json")]:
        # An index may put its shards in other folders.
        match json.loads((folder / index).read_bytes()):
            case {"weight_map": dict(shards)}:
                names.update(map(str, shards.values()))
    names.update(str(path.relative_to(folder)) for pattern in patterns for path in folder.glob(pattern))
    return sorted(name for name in names if (folder / name).is_file())


def _describe(folder: Path, name: str) -> _File:
    status = (folder / name).stat()
    return _File(name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
