"""Open the viewer on example data, in a throwaway agent dir. It needs no account, model or download.

Arguments go to `afterword ui`.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from afterword import Item, Memory

CONFIG = "memory:\n  backend: local\nmemories:\n  embeddingModel: none\n"
NOT_FOUND = "bash: pytest: command not found"
# How many days ago, the request, and the reply. In each of these, `pytest` fails before `uv run pytest` works.
PAST_WORK = [
    (59, "Round the tax on each invoice line, not on the total.", "Tax is now rounded for each line, half to even."),
    (52, "Put the customer's VAT number on the PDF invoice.", "It is printed under the address, if there is one."),
    (51, "Why do refunds show up as paid in the export?", "The export ignored the sign. Refunds are now negative."),
    (50, "Let support resend an invoice from the admin page.", "There is a Resend button, which queues the mail."),
    (44, "Warn customers a week before their card expires.", "A daily job now mails them, once for each card."),
    (43, "Show amounts in yen without decimals.", "Amounts now follow their currency's number of digits."),
    (30, "Retry a failed charge after three days.", "A failed charge is retried twice, three days apart."),
    (16, "Add credit notes to the monthly statement.", "The statement now lists credit notes below the invoices."),
]
TEAM_NOTE = "Never change an invoice once it is sent. Issue a credit note and a new invoice.\n"


def write_transcript(path: Path, days_ago: int, request: str, reply: str) -> None:
    """One turn of Claude Code."""
    messages: list[tuple[str, object]] = [("user", request)]
    for id, command, output in (("first", "pytest", NOT_FOUND), ("second", "uv run pytest", "41 passed")):
        call = {"type": "tool_use", "id": id, "name": "Bash", "input": {"command": command}}
        result = {"type": "tool_result", "tool_use_id": id, "content": output, "is_error": output == NOT_FOUND}
        messages += [("assistant", [call]), ("user", [result])]
    with path.open("w") as file:
        for step, (role, content) in enumerate([*messages, ("assistant", reply)]):
            at = datetime.now(UTC) - timedelta(days=days_ago, minutes=10 - step)
            links = {"uuid": f"{path.stem}-{step}", "parentUuid": f"{path.stem}-{step - 1}" if step else None}
            place = {"sessionId": path.stem, "cwd": "/srv/billing", "timestamp": at.isoformat()}
            print(
                json.dumps({"type": role, **links, **place, "message": {"role": role, "content": content}}), file=file
            )


def make_agent_dir(home: Path) -> Path:
    home.mkdir(mode=0o700)
    (home / "config.yml").write_text(CONFIG)
    with Memory.open(home=home, project="support-bot", background=False) as memory:
        memory.retain("Refunds over 500 euros need a second approval.")
        memory.retain("I prefer short answers, with the command to run first.", everywhere=True)
        memory.flush()
    return home


def make_project(home: Path, folder: Path) -> Path:
    project, transcripts = folder / "billing", folder / "transcripts"
    for each in (project / ".afterword/notes", transcripts):
        each.mkdir(parents=True)
    (project / "AGENTS.md").write_text("# Billing\n\n- Store money as whole cents, never as a float.\n")
    (project / "Makefile").write_text("test:\n\tuv run pytest\nlint:\n\tuv run ruff check .\n")
    (project / ".afterword/notes/sent-invoices.md").write_text(TEAM_NOTE)
    for words in (["init", "--quiet"], ["add", "."]):
        subprocess.run(["git", *words], cwd=project, check=True)
    for days_ago, request, reply in PAST_WORK:
        write_transcript(transcripts / f"past-{days_ago}.jsonl", days_ago, request, reply)

    with Memory.open(home=home, cwd=project, background=False) as memory:
        memory.consolidate([Path(__file__).with_name("transcripts"), transcripts], one_project=True)
        gone = Item("Load the sample customers with `make fixtures`.", at=datetime.now(UTC) - timedelta(days=45))
        memory.retain_many([gone])
        old = memory.retain("We deploy on Fridays, from the `release` branch.")
        memory.retain("We deploy every weekday morning, from `main`.", replaces=old)
        memory.retain("Store money as whole cents, never as a float.")
        memory.flush()
    with Memory.open(home=home, cwd=project) as memory, memory.session("today") as session:
        prompt = "A customer was charged twice again. Did we see that before, and what was the cause?"
        session.before_turn(prompt)
        session.after_tool("bash", {"command": "pytest"}, output=NOT_FOUND, status="failed")
        session.after_turn(prompt, "Yes, and the test for it still passes, so this one has another cause.")
        memory.flush()
    return project


if __name__ == "__main__":
    for name in [name for name in os.environ if name.startswith(("AFTERWORD_", "HINDSIGHT_"))]:
        del os.environ[name]
    # Outside this checkout, whose own commits and branches would count as the project's.
    with tempfile.TemporaryDirectory() as folder:
        home = make_agent_dir(Path(folder, "memory"))
        project = make_project(home, Path(folder))
        command = [sys.executable, "-m", "afterword", "ui", *sys.argv[1:]]
        with subprocess.Popen(command, cwd=project, env=os.environ | {"AFTERWORD_HOME": str(home)}) as viewer:
            for stop in (signal.SIGINT, signal.SIGTERM):  # The folder is removed once the viewer has ended.
                signal.signal(stop, lambda *_: viewer.terminate())
        sys.exit(max(viewer.returncode, 0))
