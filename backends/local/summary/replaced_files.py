"""The files that MEMORY.md has just replaced.

An editor may have MEMORY.md open at the moment when we replace it, and so save into the replaced file. That file is
therefore kept for a few seconds. No process may be running when they are over, and it may hold a secret or forgotten
text, so what has been read of it is overwritten with newlines at once. Any other text in it is a late save.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_PREFIX, _KEPT_SECONDS = ".MEMORY.md.replaced-", 5


@dataclass(frozen=True)
class ReplacedFile:
    path: Path
    data: bytes

    @property
    def new_data(self) -> bytes:
        return self.data.lstrip(b"\n")

    @property
    def was_appended_to(self) -> bool:
        return self.data.startswith(b"\n")

    def had_hash(self, content_hash: str) -> bool:
        return self.path.name.endswith(content_hash)

    def erase(self) -> bool:
        """Returns False if the text is still there. Truncating would lose a line that is being appended."""
        with suppress(OSError), self.path.open("r+b", buffering=0) as file:
            if os.fstat(file.fileno()).st_nlink == 1:  # Another link to it is the person's own, and must keep its text.
                if file.read(len(self.data)) == self.data:
                    file.seek(0)
                    file.write(b"\n" * len(self.data))
                return True
        with suppress(OSError):
            self.path.unlink()
            return True
        return False


def name_for(content_hash: str) -> str:
    """The names sort in order of time. The hash shows whether the file was saved into just before it was replaced."""
    return f"{_PREFIX}{time.time_ns()}-{os.getpid()}-{content_hash}"


def paths_beside(path: Path) -> list[Path]:
    return sorted(path.resolve().parent.glob(f"{_PREFIX}*"))


def with_text(paths: list[Path]) -> list[ReplacedFile]:
    """Those that have none are deleted once they are old."""
    found = []
    for path in paths:
        with suppress(OSError):
            file = ReplacedFile(path, path.read_bytes())
            if file.new_data:
                found.append(file)
            elif time.time() - path.stat().st_ctime > _KEPT_SECONDS:
                path.unlink()
    return found
