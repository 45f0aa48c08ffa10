"""Which project and which user a memory belongs to. A project is a repository, or a name that the caller gives."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from afterword._text.sanitize import Sanitizer
from afterword._text.strings import fingerprint, slug


@dataclass(frozen=True)
class Scope:
    """`key` names a repository on this machine; `remote` names it on any machine, if it has an origin.

    The `key` of a project that the caller named is the same everywhere.
    """

    name: str
    key: str
    remote: str | None = None
    user: str | None = None

    @property
    def id(self) -> str:
        return f"{self.user_key}/{self.key}" if self.user else self.key

    @property
    def user_key(self) -> str:
        return _key(self.user, self.user) if self.user else ""

    @property
    def user_hash(self) -> str:
        """Unlike `user_key` it has no part of the user's id, so it may outlast `erase`."""
        return fingerprint("user", self.user) if self.user else ""

    @property
    def is_named(self) -> bool:
        return self.key == named_scope(self.name, None).key

    def __str__(self) -> str:
        return f"project {self.key}" + (f", user {self.user}" if self.user else "")


def of_user(scope: Scope) -> str:
    """An SQL condition: the column `scope` holds the `id` of any project of this scope's user.

    A user's key has only letters, digits and hyphens, and "0" is the character after "/".
    """
    if not scope.user:
        return "instr(scope, '/') = 0"
    return f"(scope > '{scope.user_key}/' AND scope < '{scope.user_key}0')"


def named_scope(name: str, user: str | None) -> Scope:
    return Scope(name, _key(name, f"named:{name}"), None, user)


def scope_of(folder: Path, user: str | None) -> Scope:
    """The scope that the folder's path gives. `_projects.Place` knows better if the repository has been moved."""
    root, git_dir = find_repository(folder)
    origin = origin_address(git_dir) if git_dir else None
    remote = _key(origin.rpartition("/")[2], origin) if origin else None
    return Scope(_name(root), path_key(root), remote, user)


@lru_cache(maxsize=4096)
def path_key(root: Path, number: int = 1) -> str:
    """The key of the first project to be in this folder, or of a later one."""
    path = os.path.normcase(root)
    return _key(_name(root), path if number == 1 else f"{number}:{path}")


def find_repository(folder: Path) -> tuple[Path, Path | None]:
    """The main checkout that `folder` belongs to, and its git dir, found without running git.

    Outside a repository, it is the folder itself.
    """
    folder = Path(os.path.realpath(folder))
    for candidate in (folder, *folder.parents):
        marker = candidate / ".git"
        try:
            if marker.is_dir():
                return candidate, marker
            if not marker.is_file():
                continue
            git_dir = (candidate / _read(marker).removeprefix("gitdir:").strip()).resolve()
            if not (git_dir / "commondir").is_file():  # a submodule, which is a repository of its own
                return candidate, git_dir
            common = (git_dir / _read(git_dir / "commondir").strip()).resolve()
            return (common.parent if common.name == ".git" else common), common
        except OSError:
            continue
    return folder, None


def find_worktree(folder: Path) -> Path | None:
    """The top of the checkout or the worktree that the folder is in."""
    folder = Path(os.path.realpath(folder))
    return next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)


@lru_cache(maxsize=4096)  # A scope's id is asked for many times in each turn, and redacting is slow.
def _key(name: str, identity: str) -> str:
    return f"{slug(Sanitizer().redacted(name))}-{fingerprint(identity, length=10)}"


@lru_cache(maxsize=4096)
def _name(root: Path) -> str:
    return Sanitizer().redacted(root.name.removesuffix(".git")) or "unknown"


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def origin_address(git_dir: Path) -> str | None:
    try:
        config = _read(git_dir / "config")
    except OSError:
        return None
    url = re.search(r'\[remote "origin"\][^\[]*?^\s*url\s*=\s*(\S+)', config, re.M)
    return remote_address(url[1]) if url else None


def remote_address(url: str) -> str:
    """`host/owner/name`, the same for a clone by SSH and one by HTTPS."""
    address = re.sub(r"^(\w+://)?([^/]*@)?", "", url).rstrip("/").removesuffix(".git")
    return re.sub(r":(\d+/)?", "/", address, count=1).lower()
