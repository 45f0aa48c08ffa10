"""What operators are told about memory's work."""

import asyncio
import logging

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from afterword import AsyncMemory, InputError, UnavailableError
from afterword.integrations.opentelemetry import OpenTelemetryEvents

from support.helpers import found
from support.scripted_model import ScriptedModel

SAID = "From now on, call the quokka first."


def test_each_recall_write_delivery_and_model_call_has_one_event_without_content(opened, caplog):
    caplog.set_level(logging.DEBUG, "afterword.events")
    events, model = [], ScriptedModel(("rule", "Feed the quokka first.", SAID))
    ana = opened(project="shop", model=model, on_event=events.append, background=False).for_user("wilhelmina")
    with ana.session() as session:
        session.before_turn(SAID)
        session.after_turn(SAID, "I will.")
    ana.maintain()
    hits = ana.recall("quokka")

    calls = ["model_call"] * len(model.prompts)
    assert calls
    assert [event.name for event in events] == ["recall", "write", "delivery", *calls, "recall"]
    assert [event.name for event in events if event.automatic] == ["recall", "write"]
    assert events[1].count == 2
    assert events[-1].count == len(hits)
    for event in events:
        assert event.user == "wilhelmina"
        assert event.backend == "local"
        assert event.seconds > 0
        assert event.error is None
    assert "quokka" not in repr(events)
    assert len(caplog.records) == len(events)
    assert "quokka" not in caplog.text
    assert "wilhelmina" not in caplog.text


def test_failures_are_named_and_so_is_a_recall_that_was_not_tried(fake, opened):
    events = []
    memory = opened("hindsight", on_event=events.append, background=False)
    fake.go_down()
    for _ in range(2):
        memory.session().before_turn(SAID)
    memory.retain(SAID)
    with pytest.raises(UnavailableError):
        memory.deliver()
    assert [event.error for event in events if event.name == "recall"] == ["UnavailableError", "Skipped"]
    assert {event.error for event in events if event.name == "delivery"} == {"UnavailableError"}


def test_a_function_that_raises_does_not_break_memory(opened, caplog):
    memory = opened(on_event=lambda event: 1 / 0)
    memory.retain(SAID)
    assert found(memory, "quokka") == [SAID]
    assert "on_event raised ZeroDivisionError" in caplog.text


def test_an_async_function_is_refused_since_nothing_would_await_it(opened):
    async def on_event(event):
        pass

    with pytest.raises(InputError, match="not an async one"):
        opened(on_event=on_event)


def test_opentelemetry_gets_spans_under_the_caller_s_and_a_histogram(fake, opened):
    spans, reader, tracing = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    on_event = OpenTelemetryEvents(tracing, MeterProvider([reader]))
    ana = AsyncMemory(opened("hindsight", on_event=on_event)).for_user("wilhelmina")
    fake.go_down()

    async def request():
        with tracing.get_tracer("app").start_as_current_span("request"):
            await ana.session().before_turn(SAID)

    asyncio.run(request())
    recall, parent = spans.get_finished_spans()
    assert recall.name == "afterword recall"
    assert recall.parent.span_id == parent.context.span_id
    assert parent.start_time <= recall.start_time < recall.end_time <= parent.end_time
    assert recall.status.status_code == StatusCode.ERROR
    assert "wilhelmina" not in recall.to_json()
    (histogram,) = [
        each
        for each in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        if each.name == "afterword.duration"
    ]
    assert histogram.data.data_points[0].attributes["error.type"] == "UnavailableError"
