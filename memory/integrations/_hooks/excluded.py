"""A session stays with the project where it began, but memory is off for it while it is in an excluded folder."""

from pathlib import Path

from afterword._settings.exclude import exclusion_of
from afterword._settings.load import ConfigFile


def has_strayed(config: str | None, backend: str | None, cwd: Path, *folders: object) -> bool:
    """Whether one of the folders is excluded. Memory is opened in `cwd`, and so checks that one itself."""
    others = {Path(folder) for folder in folders if folder and isinstance(folder, str | Path)} - {cwd}
    if not others:
        return False
    exclusions = ConfigFile.locate(None, config).load(backend=backend).exclusions
    return any(exclusion_of(folder, exclusions) for folder in others)
