"""Writing files so that a crash leaves the old or the new one, and claiming a folder."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import BinaryIO, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from steadydream.errors import RunError, UsageError

Record = TypeVar("Record", bound=BaseModel)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        partial.unlink(missing_ok=True)
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunError(f"could not write {path}: {cause}. What was saved before is intact.") from error


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make the folder and keep other processes out of it. The system frees the lock if this process dies."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"another process is writing to {folder}; wait for it or stop it") from None
    except OSError as error:
        raise UsageError(f"cannot write to the folder {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def read_record(kind: type[Record], path: Path) -> Record:
    try:
        return kind.model_validate_json(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path.parent} is not a study's folder: it has no readable {path.name}") from error
    except ValidationError as error:
        raise UsageError(f"{path} is damaged: {error.errors()[0]['msg']}") from error


def require_empty(folder: Path, record_name: str, kind: str) -> None:
    """For a folder with no record yet. What a crash left of one does not count."""
    if any(not path.name.startswith((".", record_name)) for path in folder.iterdir()):
        raise UsageError(f"{folder} is not empty and holds no {kind}; choose another --logdir")


def slug(text: str) -> str:
    """Text that is safe in a file name and in a shell."""
    return re.sub(r"[^A-Za-z0-9_.=+-]+", "_", text)


def shell(*words: str | Path) -> str:
    """A command that the user can paste."""
    return shlex.join(map(str, words))


def fresh_folder(name: str) -> Path:
    """A new folder under runs/, named after `name` and the time."""
    stem = f"{slug(name)}-{datetime.now():%Y%m%d-%H%M%S}"
    for index in count(1):
        folder = Path("runs", stem if index == 1 else f"{stem}-{index}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError as error:
            if not folder.exists():
                raise UsageError("runs is not a folder here; choose one with --logdir") from error
        except OSError as error:
            raise UsageError(f"cannot make {folder}: {error.strerror}. Choose another folder with --logdir.") from error
    return folder
