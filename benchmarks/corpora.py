"""The labelled data that the benchmarks score against. None of it ships with the project: see docs/benchmarks.md."""

import json
import random
import re
import tarfile
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Conversation:
    turns: list[dict[str, Any]]  # the fields of an Item
    questions: list[tuple[str, frozenset[str]]]  # each with the refs of its evidence


def locomo(data: Path) -> list[Conversation]:
    """Categories 1 to 4, without the questions whose evidence names no turn."""
    conversations = []
    for sample in json.loads((data / "locomo10.json").read_bytes()):
        dialogue = sample["conversation"]
        turns = [
            {
                "text": f"{turn['text']} {turn.get('blip_caption', '')}".strip(),
                "speaker": turn["speaker"],
                "session": session,
                "ref": turn["dia_id"],
                "at": datetime.strptime(dialogue[f"{session}_date_time"], "%I:%M %p on %d %B, %Y").replace(tzinfo=UTC),
            }
            for session in dialogue
            if re.fullmatch(r"session_\d+", session)
            for turn in dialogue[session]
        ]
        refs = {turn["ref"] for turn in turns}
        questions = [
            (question["question"], evidence)
            for question in sample["qa"]
            if question["category"] <= 4 and (evidence := frozenset(_refs(question["evidence"])) & refs)
        ]
        conversations.append(Conversation(turns, questions))
    return conversations


def _refs(evidence: list[str]) -> list[str]:
    return [f"D{int(session)}:{int(turn)}" for session, turn in re.findall(r"D(\d+):(\d+)", " ".join(evidence))]


def coding_sessions(data: Path) -> list[tuple[Path, list[dict[str, Any]]]]:
    """Each transcript with its model-labelled facts."""
    folder = data / "rollouts"
    return [(folder / entry["file"], entry["facts"]) for entry in json.loads((folder / "facts.json").read_bytes())]


def holds(fact: dict[str, Any], texts: list[str]) -> bool:
    return any(all(part.lower() in text.lower() for part in fact["must_contain"]) for text in texts)


def history(data: Path, size: int) -> list[dict[str, Any]]:
    """LoCoMo's turns, then as many more as needed, each spliced from two so that none is a copy. Seeded."""
    turns = [
        turn | {"session": f"{number}-{turn['session']}"}
        for number, conversation in enumerate(locomo(data))
        for turn in conversation.turns
    ]
    chance, items = random.Random(0), []
    for number in range(size):
        lap, place = divmod(number, len(turns))
        turn = turns[place]
        head, tail = turn["text"].split(), chance.choice(turns)["text"].split()
        text = " ".join(head[: len(head) // 2 + 1] + tail[len(tail) // 2 :]) if lap else turn["text"]
        items.append(turn | {"text": text, "session": f"{lap}-{turn['session']}", "ref": str(number)})
    return items


def sample_questions(data: Path, count: int) -> list[str]:
    return random.Random(0).sample([text for each in locomo(data) for text, _ in each.questions], count)


@dataclass(frozen=True)
class Project:
    """A real project's sessions. Each of `episodes` and `durable` has a `question`, and strings to `match`."""

    name: str
    archive: Path
    episodes: list[dict[str, Any]]
    durable: list[dict[str, Any]]

    def unpack(self, folder: Path) -> list[Path]:
        with tarfile.open(self.archive) as archive:
            archive.extractall(folder, filter="data")
        return sorted((folder / self.name).glob("*.jsonl"))


def projects(data: Path) -> list[Project]:
    found = []
    for key_file in sorted((data / "histories").glob("*.key.json")):
        name, key = key_file.name.removesuffix(".key.json"), json.loads(key_file.read_bytes())
        found.append(Project(name, key_file.with_name(f"{name}.tar.xz"), key["episodes"], key["durable"]))
    return found


def answers(entry: dict[str, Any], text: str) -> bool:
    """Whether the first 600 characters have a string from each group."""
    lowered = text[:600].lower()
    return all(any(part.lower() in lowered for part in group) for group in entry["match"])
