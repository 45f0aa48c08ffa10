"""Tell by hand that a project has been moved to the current folder."""

import time
from collections import Counter
from dataclasses import replace

from afterword._errors import InputError
from afterword._projects.known import FormerFolder, KnownProject, ProjectsFile
from afterword._projects.locate import exists, moved, settle
from afterword._runtime.project_rows import ProjectRows
from afterword._runtime.runtime import WAIT_SECONDS, Runtime, log
from afterword._runtime.unexcluded import runtime_for
from afterword._scope import Scope, find_repository, scope_of
from afterword._text.sanitize import message_key
from afterword._transfer.projects import find_project, remove_traces
from afterword._types import Project


def attach_project(runtime: Runtime, wanted: object) -> int:
    """Returns how many items the folder had gathered meanwhile, which are merged into the project."""
    if exclusion := runtime.live_handle().exclusion:
        raise InputError(f"This folder is excluded, so no project can be attached to it: {exclusion}.")
    project = find_project(runtime, wanted)
    if runtime.scope.is_named or project.is_named:
        raise InputError("A project that is opened by name has no folder. Move its memories with export and import.")
    if not exists(runtime.cwd):
        raise InputError(f"There is no folder at {runtime.cwd}. Open memory in the project's new folder.")
    checkout, git_dir = find_repository(runtime.cwd)
    by_path = scope_of(checkout, None)
    file = ProjectsFile(runtime.home)
    here = settle(file.read(), checkout, git_dir, by_path)
    if here.key == project.key:
        return 0
    # The merge comes first, so that if it is interrupted, attaching again finishes it.
    merged = 0
    users = {each.scope.user for each in ProjectRows(runtime.database).destinations_of_all_users(here.key)}
    for user in users | {runtime.scope.user}:
        source = Scope(here.name, here.key, by_path.remote, user)
        merged += _merge(runtime, source, replace(source, name=project.name, key=project.key))
    with file.editing() as projects:
        here = settle(projects, checkout, git_dir, by_path)
        known = projects.get(project.key) or _never_noted(project, is_repository=bool(git_dir))
        projects[project.key] = moved(known._replace(former=known.former + here.former), checkout, here.marks)
        projects[here.key] = KnownProject(here.key, here.name)  # Its key stays taken, as a server may still hold it.
    return merged


def _never_noted(project: Project, *, is_repository: bool) -> KnownProject:
    """Its key was made from its path, and so is enough to recognise the transcripts that were recorded there."""
    former = FormerFolder(project.key, str(project.folder or ""), time.time(), is_repository)
    return KnownProject(project.key, project.name, former=(former,))


def _merge(runtime: Runtime, source: Scope, target: Scope) -> int:
    rows = ProjectRows(runtime.database)
    if not runtime.handle.backend.runs_in_process:
        rows.hand_over_guards(source, target)
        if rows.last_write(source) and not source.remote:
            log.warning("What was stored here since the move stays on the server, as project %s.", source.key)
        return 0
    with runtime_for(runtime, source) as old, runtime_for(runtime, target) as new:
        with old.reading_everything(old.handle) as backend:
            records = [record for record in backend.export() if not record.everywhere]
        turns = [each for each in records if each.kind == "turn" and each.session]
        roles = ((each, "assistant" if each.speaker == "assistant" else "user") for each in turns)
        with runtime.database.transaction():
            rows.hand_over_guards(source, target)
            forgotten = new.forgets.ids(target, by_name_only=True)
            new.outbox.add(new.handle.destination, [each for each in records if each.id not in forgotten])
            # A session that goes on must not give a repeated message the id of an earlier one.
            counts = Counter(message_key(each.session or "", role, each.text) for each, role in roles)
            new.shared.raise_occurrences(target, counts)
        new.delivery.drain(new.handle, WAIT_SECONDS)
        remove_traces(old)
    return len(records)
