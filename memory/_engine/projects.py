"""Manage whole projects: list them, forget one, and attach one that has been moved."""

import os
from dataclasses import replace
from datetime import UTC, datetime

from afterword._engine.engine import WAIT_SECONDS, Engine
from afterword._engine.forget import forget
from afterword._engine.handle import Handle, log
from afterword._errors import AfterwordError, InputError, UnavailableError
from afterword._projects import Place, ProjectsFile, attach_folder, exists, forget_folder, matching, with_folder
from afterword._records import Selector
from afterword._scope import Scope, scope_of
from afterword._text.strings import one_line, printable, shorten
from afterword._types import Project


def list_projects(engine: Engine, scope: Scope) -> list[Project]:
    """The most recently used first."""
    with engine.managing(scope) as handle:
        stored = _stored_projects(engine, handle) if handle.is_on else []
    known = ProjectsFile(engine.home).read()
    projects = [with_folder(each, known, engine.settings.exclusions) for each in stored]
    projects = [each for each in projects if each.messages != 0 or each.notes != 0 or each.is_gone]
    return sorted(projects, key=lambda each: (-each.last_used.timestamp() if each.last_used else 0, each.key))


def find_project(engine: Engine, scope: Scope, wanted: object) -> Project:
    """By its key, its name, its folder, or the start of its key."""
    if not isinstance(wanted, str | os.PathLike) or not (text := os.fspath(wanted).strip()) or "\0" in text:
        raise InputError("Name a project by its key, its name or its folder. `afterword projects` lists them.")
    matches = matching(list_projects(engine, scope), text)
    shown = shorten(one_line(printable(engine.handle(scope).sanitizer.clean(text))), 200)
    if not matches:
        raise InputError(f"There is no project {shown}. `afterword projects` lists them.")
    if len(matches) > 1:
        raise InputError(f"{shown} could be any of {', '.join(each.key for each in matches[:5])}. Give one key.")
    return matches[0]


def forget_project(engine: Engine, scope: Scope, wanted: object) -> int:
    """Returns how many items went."""
    project, jobs = find_project(engine, scope, wanted), engine.store.jobs
    with engine.managing(_scope_to_clear(engine, scope, project)) as handle:
        with handle.timed("forget") as outcome:
            outcome.count = forget(engine, handle, Selector(project=True))
        if not jobs.removals(handle.destination):  # Otherwise it stays listed, and can be forgotten again.
            _remove_traces(engine, handle)
    if not engine.store.destinations.of_project(project.key):
        forget_folder(engine.home, project.key)
    return outcome.count


def attach_project(engine: Engine, scope: Scope, wanted: object) -> int:
    """Returns how many items the folder had gathered meanwhile, which are merged into the project."""
    cwd, is_on = engine.options.cwd, engine.open_or_raise(scope).is_on
    if engine.exclusion:
        raise InputError(f"This folder is excluded, so no project can be attached to it: {engine.exclusion}.")
    if not is_on:
        raise InputError("Memory is off, so no project can be attached. Turn it on with `afterword use local`.")
    project = find_project(engine, scope, wanted)
    if scope.is_named or project.is_named:
        raise InputError("A project that is opened by name has no folder. Move its memories with export and import.")
    if not exists(cwd):
        raise InputError(f"There is no folder at {cwd}. Open memory in the project's new folder.")
    here = Place(engine.home, cwd, scope_of(cwd, None)).scope
    if here.key == project.key:
        return 0
    # The merge comes first, so that if it is interrupted, attaching again finishes it.
    merged = 0
    for user in {scope.user, *(each.scope.user for each in engine.store.destinations.of_project(here.key))}:
        source = replace(here, user=user)
        merged += _merge(engine, source, replace(source, name=project.name, key=project.key))
    attach_folder(engine.home, cwd, project)
    return merged


def _merge(engine: Engine, source: Scope, target: Scope) -> int:
    store = engine.store
    if not engine.settings.backend_class.runs_in_process:
        store.hand_over(source, target)
        if store.destinations.last_write(source) and not source.remote:
            log.warning("What was stored here since the move stays on the server, as project %s.", source.key)
        return 0
    with engine.managing(source) as old, engine.managing(target) as new:
        with engine.reading_everything(old) as backend:
            records = [record for record in backend.export() if not record.everywhere]
        with store.db.transaction():
            store.hand_over(source, target)
            forgotten = store.policy.removed(target, [each.id for each in records], by_name_only=True)
            store.add_copied(
                new.destination, [each for each in records if each.id not in forgotten], engine.settings_hash
            )
        engine.runner.drain(new, WAIT_SECONDS)
        _remove_traces(engine, old)
    return len(records)


def _remove_traces(engine: Engine, handle: Handle) -> None:
    """Delete the project from the backend, with its files, and from the shared state."""
    with engine.deliverer.lock(handle.destination, WAIT_SECONDS) as is_locked:
        if not is_locked:
            raise UnavailableError(f"A delivery to {handle.name} is still under way. Try again.")
        with handle.use() as backend:
            backend.erase_project()
        engine.store.delete_project(handle.destination)
    engine.store.db.scrub()


def _stored_projects(engine: Engine, handle: Handle) -> list[Project]:
    jobs = engine.store.jobs
    used = [each for each in engine.store.destinations.used(handle.scope) if each.backend == handle.name]
    for destination in used if handle.is_in_process and engine.may_deliver(handle) else ():
        if jobs.counts(destination.scope)[0]:  # So that the turns that are held count too.
            jobs.release(destination.scope, reads=False)
            engine.deliverer.attempt(destination, WAIT_SECONDS)
    with handle.use() as backend:
        listed = backend.list_projects()
    projects = {project.key: project for project in listed or ()}
    scopes = {destination.scope.key: destination.scope for destination in used}
    is_reachable = True
    for done, scope in enumerate(scopes.values()):
        if listed is not None:
            project = projects.get(scope.key, Project(key=scope.key, name=scope.name, messages=0, notes=0))
            projects[scope.key] = replace(project, name=scope.name)
            continue
        engine.options.progress("Counting", done, len(scopes))
        last_write = engine.store.destinations.last_write(scope)
        last_used = datetime.fromtimestamp(last_write, UTC) if last_write else None
        projects[scope.key] = Project(key=scope.key, name=scope.name, last_used=last_used)
        try:
            if is_reachable:
                projects[scope.key] = _counted(engine, scope, projects[scope.key])
        except AfterwordError as error:
            log.warning("Sizes are missing. %s", handle.sanitizer.error(error))
            is_reachable = False
    return list(projects.values())


def _counted(engine: Engine, scope: Scope, project: Project) -> Project:
    with engine.managing(scope) as handle, handle.use() as backend:
        records = [(each.kind, each.at) for each in backend.export() if not each.everywhere]
    kinds = [kind for kind, _ in records]
    last_used = max((at for _, at in records), default=project.last_used)
    return replace(project, messages=kinds.count("turn"), notes=kinds.count("note"), last_used=last_used)


def _scope_to_clear(engine: Engine, own: Scope, project: Project) -> Scope:
    """On a server, clones of one remote share their memories. The others' stay while one is in use here."""
    used = [each.scope for each in engine.store.destinations.used(own)]
    scope = next((each for each in used if each.key == project.key), Scope(project.name, project.key, user=own.user))
    with engine.managing(scope) as handle:
        if handle.is_in_process or not scope.remote:
            return scope
    known = ProjectsFile(engine.home).read()
    clones = [each.key for each in (*used, own) if each.remote == scope.remote and each.key != scope.key]
    if in_use := [key for key in clones if key not in known or known[key].is_in_place()]:
        log.warning("%s is a clone of the same remote, so what other clones stored on the server is kept.", in_use[0])
        return replace(scope, remote=None)
    return scope
