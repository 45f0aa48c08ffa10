"""What a hook that searches costs as a project grows. Each is a process of its own, as it is under a host."""

import json
import os
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from corpora import projects
from harness import AFTERWORD, in_fresh_process, report, scratch, wait_for_worker
from hook_replay import use_repository

from afterword import Memory

_LAPS, _PROMPTS, _LAP_SECONDS = 11, 8, 100 * 86_400


def measure(data: Path) -> None:
    """The largest history, and then that with ten earlier copies of its sessions."""
    project = max(projects(data), key=lambda each: each.archive.stat().st_size)
    tasks = json.loads(Path(__file__).with_name("decisions.json").read_bytes())
    prompts = [each["prompt"] for each in tasks if each["project"] == project.name][:_PROMPTS]
    with scratch() as root:
        use_repository(data, project, root)
        with Memory.open(background=False) as memory:
            memory.consolidate(project.unpack(root), one_project=True)
        costs = []
        for laps in (1, _LAPS):
            sessions = _multiply(root / "home/local.db", laps)
            with Memory.open(background=False) as memory:
                memory.flush(3600)
            # A child's peak memory starts from its parent's, so the parent must be small.
            runs = in_fresh_process(_run_hooks, prompts, root, laps)
            cpu, elapsed, megabytes, answered = zip(*runs, strict=True)
            costs.append((median(cpu), median(elapsed)))
            figures = f"CPU {median(cpu):.2f} s; elapsed {median(elapsed):.2f} s; at most {max(megabytes):.0f} MB"
            report(f"{sessions:,} sessions", f"{figures}; {sum(answered)} of {len(runs)} prompts got a block")
        report("Ratio", f"CPU {costs[1][0] / costs[0][0]:.2f}; elapsed {costs[1][1] / costs[0][1]:.2f}")


def _run_hooks(prompts: list[str], root: Path, laps: int) -> list[tuple[float, float, float, bool]]:
    runs = []
    for number, prompt in enumerate(prompts):
        event = {"hook_event_name": "UserPromptSubmit", "session_id": f"new-{laps}-{number}", "prompt": prompt}
        (root / "event.json").write_text(json.dumps(event | {"cwd": str(root / "project")}))
        with (root / "event.json").open() as stdin:
            started = time.perf_counter()
            hook = subprocess.Popen([AFTERWORD, "hook", "claude-code"], stdin=stdin, stdout=subprocess.PIPE)
            output, usage = hook.stdout.read(), os.wait4(hook.pid, 0)[2]
        runs.append(
            (usage.ru_utime + usage.ru_stime, time.perf_counter() - started, usage.ru_maxrss / 1024, bool(output))
        )
        wait_for_worker(root / "home")
    return runs


def _multiply(database: Path, laps: int) -> int:
    """Copy the sessions under new ids and times, with their passages and vectors. Returns how many there now are."""
    with closing(sqlite3.connect(database)) as db, db:
        db.create_function("iso", 1, lambda epoch: time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(epoch)))
        keys = {"records": "seq", "passages": "id", "vectors": "seq", "sessions": "rowid"}
        last = {table: db.execute(f"SELECT max({key}) FROM {table}").fetchone()[0] for table, key in keys.items()}

        def copy(table: str, where: str, **changed: str) -> None:
            names = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(changed.get(name, name) for name in names)
            db.execute(f"INSERT INTO {table} SELECT {values} FROM {table} WHERE {where}")

        records = f"(SELECT seq FROM records WHERE seq <= {last['records']} AND session NOT LIKE 'new-%')"
        passages = f"(SELECT id FROM passages WHERE record IN {records})"
        vectors = f"(SELECT seq FROM vectors WHERE passage IN {passages})"
        for lap in range(1, laps):
            record, passage, vector = (lap * last[table] for table in ("records", "passages", "vectors"))
            named, earlier = f"'{lap}-' || ", f" - {lap * _LAP_SECONDS}"
            times = {"epoch": f"epoch{earlier}", "at": f"iso(epoch{earlier})"}
            copy(
                "records",
                f"seq IN {records}",
                seq=f"seq + {record}",
                id=f"{named}id",
                session=f"{named}session",
                **times,
            )
            copy("tool_calls", f"record IN {records}", record=f"record + {record}")
            copy("passages", f"id IN {passages}", id=f"id + {passage}", record=f"record + {record}")
            copy("vectors", f"seq IN {vectors}", seq=f"seq + {vector}", passage=f"passage + {passage}")
            copy("token_vectors", f"vector IN {vectors}", vector=f"vector + {vector}")
            own = f"rowid <= {last['sessions']} AND id NOT LIKE 'new-%'"
            copy("sessions", own, id=f"{named}id", last_at=f"last_at{earlier}")
        return db.execute("SELECT count(*) FROM sessions WHERE id NOT LIKE 'new-%'").fetchone()[0]
