"""The time and the weight of each of the viewer's pages, as a project grows tenfold."""

import os
import re
import shutil
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from corpora import projects
from harness import report, scratch, timed
from hook_replay import use_repository

from afterword import Memory

from support.browser import signed_in, viewer

_RUNS, _LAPS, _LAP_SECONDS = 25, 11, 100 * 86_400
_QUESTION = "why do the tests fail after a rebase?"


def measure(data: Path) -> None:
    """The largest history, and that with ten earlier copies of its sessions. The two take turns. Times are medians."""
    project = max(projects(data), key=lambda each: each.archive.stat().st_size)
    with scratch("memory.backend: local\nmemories.embeddingModel: none") as root:
        use_repository(data, project, root)
        with Memory.open(background=False) as memory:
            memory.consolidate(project.unpack(root), one_project=True)
            session = max(memory.sessions(limit=50), key=lambda each: each.messages).id
            message = memory.list(kind="turn", session=session, limit=1)[0].id
        _multiply(shutil.copytree(root / "home", root / "large") / "local.db")
        with ExitStack() as stack:
            sizes, clients = [], []
            for home in (root / "home", root / "large"):
                with Memory.open(home=home, background=False) as memory:
                    memory.flush(3600)
                    sizes.append(f"{len(memory.sessions()):,} sessions")
                link = stack.enter_context(viewer(env=os.environ | {"AFTERWORD_HOME": str(home)}))
                clients.append(stack.enter_context(signed_in(link)))
            report("Page", " | ".join([*sizes, "Ratio", "Weight with the stylesheet"]))
            style = clients[0].get(clients[0].base_url.join("/style.css")).content
            lines = [re.findall(r"\?line=\w+", client.get("").text) for client in clients]
            line = next(each for each in lines[0] if each in lines[1])
            for name, address in _pages(line, session, message).items():
                weight = max(len(client.get(address).raise_for_status().content + style) for client in clients)
                runs = [[timed(client.get, address) for client in clients] for _ in range(_RUNS)]
                few, many = map(median, zip(*runs, strict=True))
                report(name, f"{few:.1f} ms | {many:.1f} ms | {many / few:.2f} | {weight / 1000:.0f} KB")


def _pages(line: str, session: str, message: str) -> dict[str, str]:
    return {
        "Briefing": "",
        "Briefing, with a line open": line,
        "Sessions": "sessions",
        "A long session": f"session?id={session}",
        "A message": f"entry?id={message}",
        "Search, with no query": "search",
        "Search": f"search?q={_QUESTION}",
        "Changes": "changes",
        "Team notes": "team",
        "Projects and health": "projects",
    }


def _multiply(database: Path) -> None:
    """Copy the sessions under new ids and times, with their notes and failures, which the pages list too."""
    with closing(sqlite3.connect(database)) as db, db:
        records, passages = (db.execute(f"SELECT max(rowid) FROM {t}").fetchone()[0] for t in ("records", "passages"))
        copied = f"IN (SELECT seq FROM main.records WHERE seq <= {records} AND session IS NOT NULL)"
        tables = {"records": f"seq {copied}", **dict.fromkeys(("notes", "tool_calls", "passages"), f"record {copied}")}
        tables |= {"sessions": "TRUE", "failures": "TRUE"}
        for table, where in tables.items():
            db.execute(f"CREATE TEMP TABLE first_{table} AS SELECT * FROM {table} WHERE {where}")
        for lap, table in ((lap, table) for lap in range(1, _LAPS) for table in tables):
            earlier = f" - {lap * _LAP_SECONDS}"
            changed = {name: f"'{lap}-' || {name}" for name in ("id", "session")}
            changed |= {name: f"{name} + {lap * records}" for name in ("seq", "record")}
            changed |= {name: name + earlier for name in ("epoch", "last_at", "at")}
            changed |= {
                "records": {"at": f"strftime('%Y-%m-%dT%H:%M:%S+00:00', epoch{earlier}, 'unixepoch')"},
                "passages": {"id": f"id + {lap * passages}"},
            }.get(table, {})
            values = ", ".join(changed.get(row[1], row[1]) for row in db.execute(f"PRAGMA table_info({table})"))
            db.execute(f"INSERT INTO {table} SELECT {values} FROM first_{table}")
