"""Copy a project's memories from the live backend to the one that will replace it."""

from itertools import islice

from afterword._backend.handle import BackendHandle
from afterword._errors import InputError, UnavailableError
from afterword._records import record_to_json
from afterword._runtime.root import RootRuntime
from afterword._runtime.runtime import Runtime
from afterword._text.strings import fingerprint, plural
from afterword._transfer.export import sanitized_record

_BATCH = 200


def carry_to(runtime: RootRuntime, backend: str) -> int:
    """Returns the number of records. After an interruption, a second call goes on where the first one stopped."""
    source = runtime.live_handle()
    if not source.is_on:
        return 0
    target = runtime.open_handle(runtime.load_settings(backend))
    try:
        if not target.is_on:
            raise InputError(f"{target.name} keeps nothing, so nothing can be carried to it. Switch without carry.")
        return 0 if target.destination.key == source.destination.key else _copy(runtime, source, target)
    finally:
        target.close_when_idle()


def _copy(runtime: Runtime, source: BackendHandle, target: BackendHandle) -> int:
    """The records go into the queue, so this works even while the new backend is down."""
    route = fingerprint(source.destination.key, target.destination.key)
    forgotten = runtime.forgets.ids(runtime.scope, by_name_only=True)
    done = runtime.shared.carried(route)
    runtime.keep_credentials(target)
    count = 0
    try:
        with runtime.reading_everything(source) as backend:
            runtime.outbox.mark_used(source.destination)
            records = (record for record in backend.export() if record.id not in forgotten)
            while batch := list(islice(records, _BATCH)):
                new = [
                    sanitized_record(record_to_json(each), target.sanitizer) for each in batch if each.id not in done
                ]
                with runtime.database.transaction():
                    runtime.outbox.add(target.destination, new)
                    runtime.shared.record_replacements(runtime.scope, new)
                    runtime.shared.mark_carried(route, (record.id for record in new))
                count += len(batch)
                runtime.progress("Carrying", count, 0)
    except UnavailableError as error:
        raise UnavailableError(
            f"Carrying stopped after {plural(count, 'item')}, and memory is still {source.name}: {error} "
            "Repeat to resume, or switch without carry."
        ) from error
    runtime.shared.finish_carry(route)
    return count
