"""Report memory's work to OpenTelemetry: `Memory.open(on_event=OpenTelemetryEvents())`."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress

from opentelemetry import metrics, trace

from afterword import AfterwordError, Event

__all__ = ["OpenTelemetryEvents"]

_Sizes = dict[tuple[str, str, str], int]
_NANOSECONDS = 1e9
_BUCKET_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class OpenTelemetryEvents:
    """Makes a span of each event, and adds it to the histogram `afterword.duration`. It leaves out the user's id.

    The gauge `afterword.queue` has the undelivered writes of each memory that this was given to, with all its users'.
    Without arguments it uses the global providers. The span of a call that you made is a child of your current span.
    """

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, meter_provider: metrics.MeterProvider | None = None
    ) -> None:
        self._tracer = trace.get_tracer("afterword", tracer_provider=tracer_provider)
        self._queues: list[weakref.WeakMethod[Callable[[], _Sizes]]] = []
        meter = metrics.get_meter("afterword", meter_provider=meter_provider)
        meter.create_observable_gauge(
            "afterword.queue", [self._queue_sizes], "{write}", "Writes that are not delivered"
        )
        self._duration = meter.create_histogram(
            "afterword.duration",
            unit="s",
            description="How long each operation of memory took",
            explicit_bucket_boundaries_advisory=_BUCKET_SECONDS,
        )

    def __call__(self, event: Event) -> None:
        attributes: dict[str, str | bool | int] = {
            "afterword.operation": event.name,
            "afterword.backend": event.backend,
            "afterword.project": event.project,
            "afterword.automatic": event.automatic,
        }
        if event.error:
            attributes["error.type"] = event.error
        self._duration.record(event.seconds, attributes)

        start = int(event.started_at.timestamp() * _NANOSECONDS)
        attributes = attributes | {"afterword.count": event.count}
        span = self._tracer.start_span(f"afterword {event.name}", start_time=start, attributes=attributes)
        if event.error:
            span.set_status(trace.StatusCode.ERROR)
        span.end(start + int(event.seconds * _NANOSECONDS))

    def _observe(self, queue: "weakref.WeakMethod[Callable[[], _Sizes]]") -> None:
        """`Memory.open` calls this."""
        self._queues = [*(each for each in self._queues if each()), queue]

    def _queue_sizes(self, options: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        sizes: _Sizes = {}
        for get_sizes in filter(None, (each() for each in self._queues)):
            with suppress(AfterwordError):
                sizes |= get_sizes()
        for (backend, project, state), size in sizes.items():
            yield metrics.Observation(
                size, {"afterword.backend": backend, "afterword.project": project, "afterword.state": state}
            )
