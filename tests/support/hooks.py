"""Fire a host's hooks in this process, and keep a Claude Code transcript beside them."""

import io
import json
import time
import uuid
from contextlib import redirect_stderr, redirect_stdout
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

from afterword.hosts import hook, opened, worker

from support import transcripts as t


def run(event, host="claude-code"):
    """Return the hook's stdout and stderr. No worker is started, so the test decides when jobs run."""
    stdin = io.TextIOWrapper(io.BytesIO(event.encode() if isinstance(event, str) else event))
    with (
        patch("sys.stdin", stdin),
        patch.object(worker, "start"),
        patch("os._exit"),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
    ):
        hook.run(host, {})
    return stdout.getvalue(), stderr.getvalue()


def fire(name, session, host="claude-code", **fields):
    """Return the hook's output, or {}."""
    event = {"hook_event_name": name, "session_id": session, "cwd": str(Path.cwd()), **fields}
    stdout, stderr = run(json.dumps(event), host)
    output = json.loads(stdout or "{}")
    assert not stderr or "systemMessage" in output, stderr
    return output


def prepare(host="claude-code"):
    """Do in this process what the worker does, which leaves the briefing for the next session's hook."""
    event, options = {"hook_event_name": "Stop", "session_id": "any", "cwd": str(Path.cwd())}, {"host": host}
    key = hook._Hook(hook.load_host(host), event, "Stop", options)._briefing_key
    with opened.open_memory(options, Path.cwd()) as memory:
        memory.maintain()
        opened.prepare_briefing(memory, key)
        assert memory._engine.store.briefings.get(key)


class Conversation:
    """A session of Claude Code that goes on now. What is said reaches its file only at `save`."""

    def __init__(self, folder, id=None, records=(), **fields):
        self.id, self.records, self.fields = id or str(uuid.uuid4()), list(records), fields
        self.path = folder / f"{self.id}.jsonl"

    def say(self, role, text):
        time.sleep(0.002)  # A transcript's times are in milliseconds.
        links = {"uuid": str(uuid.uuid4()), "parentUuid": self.records[-1]["uuid"] if self.records else None}
        record = t.claude_record(len(self.records), role, text, self.id, **self.here_and_now(), **self.fields)
        self.records.append(record | links)
        time.sleep(0.002)
        return self

    @staticmethod
    def here_and_now():
        return {"cwd": Path.cwd(), "timestamp": datetime.now(UTC).isoformat(timespec="milliseconds")}

    def turn(self, prompt, reply):
        return self.say("user", prompt).say("assistant", reply)

    def save(self):
        return t.write(self.path, self.records)

    def fire(self, name, *, names_transcript=True, **fields):
        return fire(name, self.id, transcript_path=str(self.path) if names_transcript else None, **fields)

    def hooked_turn(self, prompt, reply, **options):
        self.say("user", prompt).fire("UserPromptSubmit", prompt=prompt, **options)
        self.say("assistant", reply).save()
        self.fire("Stop", last_assistant_message=reply, **options)

    def fork(self, *, names_origin):
        """The copies keep their ids and times. Unless it `names_origin`, nothing shows which session is the fork."""
        fork = Conversation(self.path.parent)
        origin = {"forkedFrom": {"sessionId": self.id}} if names_origin else {}
        fork.records = [origin | record | {"sessionId": fork.id} for record in self.records]
        return fork

    def subagent(self):
        name = uuid.uuid4().hex[:7]
        child = Conversation(self.path.parent, self.id, isSidechain=True, agentId=name)
        child.path = self.path.with_suffix("") / f"subagents/agent-{name}.jsonl"
        return child
