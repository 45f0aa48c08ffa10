"""The kinds of note, their headings, and which of them each `memories.profile` uses."""

from dataclasses import dataclass

# These two are sections, not kinds of note: one for global notes, and one for saved notes that have no kind.
EVERYWHERE, SAVED = "everywhere", "saved"
HEADINGS = {
    EVERYWHERE: "All projects",
    SAVED: "Saved notes",
    "about": "What it is",
    "person": "Who they are",
    "health": "Health",
    "preference": "Likes and habits",
    "command": "Commands",
    "rule": "Rules from the user",
    "decision": "Decisions",
    "pitfall": "Pitfalls",
    "plan": "Plans",
    "change": "What changed",
    "open": "Where things stand",
}


@dataclass(frozen=True)
class Profile:
    """`shares` gives each kind of line its share of the briefing, for when the kinds are written one at a time."""

    name: str
    note_kinds: tuple[str, ...]
    shares: dict[str, float]
    is_about_code: bool


CODING = Profile(
    "coding",
    ("about", "command", "rule", "decision", "pitfall", "open"),
    {"about": 0.12, "command": 0.1, "rule": 0.18, "decision": 0.3, "pitfall": 0.22, "open": 0.08},
    is_about_code=True,
)
ASSISTANT = Profile(
    "assistant",
    ("person", "health", "preference", "rule", "plan"),
    {"person": 0.25, "health": 0.2, "preference": 0.2, "rule": 0.1, "plan": 0.15, "change": 0.1},
    is_about_code=False,
)
PROFILES = {profile.name: profile for profile in (CODING, ASSISTANT)}
