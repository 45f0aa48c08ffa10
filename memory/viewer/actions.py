"""What each form does. An action returns a sentence for the page that follows, or a page of its own."""

from collections.abc import Callable

from afterword import InputError, UnavailableError
from afterword.viewer.pages import selected
from afterword.viewer.visit import View, Visit
from afterword.viewer.wording import digest, plural, tilde

_DELIVERY_SECONDS = 10


def save(visit: Visit) -> str:
    """Add, correct or pin. Each saves a note in the user's own words, in place of any that are selected."""
    memory, replaced, queued = visit.memory, selected(visit), ""
    if not memory.is_on:
        raise InputError("Memory is off, so nothing was saved. Turn it on under Projects and health.")
    for id in replaced or [""]:
        old = memory.get(id, 0) if id else None
        everywhere = bool(visit.text("everywhere") or (old and old.kind == "global"))
        metadata = old.metadata if old else None
        memory.retain(visit.text("text"), everywhere=everywhere, replaces=id or None, metadata=metadata)
        queued = _deliver(visit)
    if visit.text("pin"):
        return f"Pinned. It is now a saved note, which no model rewrites. {queued}"
    return f"Corrected. The old wording is kept, marked as replaced. {queued}" if replaced else f"Saved. {queued}"


def _deliver(visit: Visit) -> str:
    """What went wrong, if anything. The write is safe in the queue."""
    try:
        return " ".join(f"Set aside: {refusal}" for refusal in visit.memory.deliver(_DELIVERY_SECONDS))
    except UnavailableError as error:
        return f"It waits in the queue: {error}"


def forget(visit: Visit) -> str:
    memory, session = visit.memory, visit.text("session")
    shared = {note.id for note in memory.team_notes() if note.state == "accepted"}
    count = memory.forget(session=session) if session else sum(map(memory.forget, selected(visit)))
    left = [note.path for note in memory.team_notes() if note.id in shared and note.state == "rejected"]
    advice = "".join(f" `{tilde(path)}` still has it, for the team: delete that file, and commit." for path in left)
    return f"Forgot {plural(count, 'item')}.{advice} {_deliver(visit)}"


def share(visit: Visit) -> str:
    path = visit.memory.share(visit.text("id"), reason=visit.text("reason") or None)
    return f"Wrote `{tilde(path)}`. Commit it to share it with your team."


def propose(visit: Visit) -> str:
    """Only the very diff that was shown is written."""

    def approve(diff: str) -> bool:
        if digest(diff) != visit.text("diff"):
            raise InputError("AGENTS.md has changed since the preview, so nothing was written. Preview it again.")
        return True

    path = visit.memory.share(visit.text("id"), reason=visit.text("reason") or None, to="AGENTS.md", approve=approve)
    return f"Added it to `{tilde(path)}`. Nothing was committed." if path else "AGENTS.md has it already."


def review(visit: Visit) -> str:
    if trust := visit.text("trust"):
        visit.memory.review(trust=trust == "yes")
        return "This repository's notes are accepted from now on." if trust == "yes" else "New notes wait for you."
    accepted = visit.fields.getlist("accept")
    visit.memory.review(accept=accepted, reject=visit.fields.getlist("reject"))
    return "Accepted. New sessions are told it, as the team's." if accepted else "Rejected. No session is told it."


def use(visit: Visit) -> str:
    backend, carry = visit.text("backend"), bool(visit.text("carry"))
    project = visit.project if carry else None
    result, warnings = visit.workspace.run("use", *(["--carry"] if carry else []), "--", backend, project=project)
    carried = f" Copied {plural(result['carried'], 'item')}." if carry else ""
    return f"Memory is now {result['backend']}.{carried} {warnings}"


def exclude(visit: Visit) -> str:
    memory, is_excluded = visit.workspace.project(visit.text("project")).memory, not visit.text("undo")
    memory.set_excluded(is_excluded)
    if is_excluded:
        return f"{memory.scope.name} is excluded: memory is off there. What is stored of it is kept."
    return f"{memory.scope.name} is no longer excluded. What was said there meanwhile will not be stored."


def sync(visit: Visit) -> str:
    refusals = visit.memory.deliver(_DELIVERY_SECONDS, retry=True)
    return f"The backend refused {plural(len(refusals), 'write')}." if refusals else "The queue is delivered."


def doctor(visit: Visit) -> View:
    """This is an action, since its test of the language model may cost money."""
    return View("doctor", visit.workspace.run("doctor", project=visit.project)[0])


ACTIONS: dict[str, Callable[[Visit], str | View]] = {
    each.__name__: each for each in (save, forget, share, propose, review, use, exclude, sync, doctor)
}
