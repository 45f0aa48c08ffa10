"""The time and the weight of each of the viewer's pages, as a project grows tenfold."""

import re
from html import unescape
from pathlib import Path
from statistics import median

import httpx
from corpora import projects
from harness import report, scratch, timed
from hook_replay import use_repository
from hook_scale import _LAPS, _multiply

from afterword import Memory

from support.browser import signed_in, viewer

_RUNS = 15
_QUESTION = "why do the tests fail after a rebase?"


def measure(data: Path) -> None:
    """The largest history, and then that with ten earlier copies of its sessions. Times are medians."""
    project = max(projects(data), key=lambda each: each.archive.stat().st_size)
    with scratch("memory.backend: local\nmemories.embeddingModel: none") as root:
        use_repository(data, project, root)
        with Memory.open(background=False) as memory:
            memory.consolidate(project.unpack(root), one_project=True)
        sizes, results, pages = [], [], {}
        for laps in (1, _LAPS):
            sizes.append(_multiply(root / "home/local.db", laps))
            with Memory.open(background=False) as memory:
                memory.flush(3600)
                longest = max(memory.sessions(limit=50), key=lambda each: each.messages).id
                message = memory.list(kind="turn", session=longest, limit=1)[0].id
            with viewer() as link, signed_in(link) as client:
                pages = pages or _pages(client, longest, message)
                results.append({name: _load(client, address) for name, address in pages.items()})
        report("Page", f"{sizes[0]:,} sessions | {sizes[1]:,} sessions | Ratio | Weight")
        for name in pages:
            (few, light), (many, heavy) = (each[name] for each in results)
            report(name, f"{few:.1f} ms | {many:.1f} ms | {many / few:.2f} | {max(light, heavy) / 1000:.0f} KB")


def _pages(client: httpx.Client, session: str, message: str) -> dict[str, str]:
    line = re.findall(r'href="\./(\?line=[^"#]+)', client.get("").text)[0]
    return {
        "Briefing": "",
        "Briefing, with a line open": unescape(line),
        "Sessions": "sessions",
        "A long session": f"session?id={session}",
        "A message": f"entry?id={message}",
        "Search, with no query": "search",
        "Search": f"search?q={_QUESTION}",
        "Changes": "changes",
        "Team notes": "team",
        "Projects and health": "projects",
    }


def _load(client: httpx.Client, address: str) -> tuple[float, int]:
    """Milliseconds, and bytes with the stylesheet."""
    page = client.get(address).raise_for_status()
    weight = len(page.content) + len(client.get(page.url.join("/style.css")).content)
    return median(timed(client.get, address) for _ in range(_RUNS)), weight
