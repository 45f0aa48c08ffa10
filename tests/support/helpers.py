"""Small things that many tests need."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

AFTERWORD = str(Path(sys.executable).with_name("afterword"))


def cli(*arguments, stdin=b"", code=0, **options):
    """Run the real command. Fail if it prints a traceback or does not exit with `code`."""
    data = stdin.encode() if isinstance(stdin, str) else stdin
    done = subprocess.run([AFTERWORD, *map(str, arguments)], input=data, capture_output=True, timeout=900, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == code, done.stderr
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def python(source, **options):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=300, **options)


def eventually(condition, seconds=60):
    """Wait until `condition` returns something true, and return that. The time limit only prevents a hang."""
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, f"the condition was still false after {seconds} s"
        time.sleep(0.02)
    return result


def workers(home):
    listing = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True).stdout
    return [line for line in listing.splitlines() if re.search(r"-m afterword\S+\.worker", line) and str(home) in line]


def files_holding(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text.lower().encode() in path.read_bytes().lower()]


def backend_of(memory):
    """The live backend, for a test of the backend contract. No public name gives it."""
    with memory._engine.handle(memory.scope).use() as backend:
        return backend


def stored(memory):
    """The texts that the live backend holds, without delivering anything first."""
    return [record.text for record in backend_of(memory).export()]


def found(memory, query, **options):
    return [hit.text for hit in memory.recall(query, **options)]


def say(memory, session, *prompts, reply="Thank you, I have noted that.", **options):
    """A whole conversation, which has been delivered when this returns."""
    with memory.session(session) as conversation:
        for prompt in prompts:
            conversation.before_turn(prompt)
            conversation.after_turn(prompt, reply, **options)
    memory.flush()


def prompts_of(memory):
    return [entry.text for entry in memory.list() if entry.speaker != "assistant"]


def consolidate(memory, *paths):
    return memory.consolidate(paths, one_project=True)


def written(home, name):
    return "".join(path.read_text(encoding="utf-8") for path in home.glob(f"memories/*/{name}"))


def listed(memory, *kinds):
    """The entries of exactly these kinds. To `Memory.list`, "note" would mean notes of every kind."""
    return [entry for entry in memory.list() if entry.kind in kinds]
