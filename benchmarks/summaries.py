"""How much a digest keeps, and what making it costs."""

import json
import re
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import mean

from corpora import coding_sessions, holds
from harness import afterword, in_fresh_process, peak_megabytes, percentile, report, scratch, timed

from afterword._redaction import MASK, redact
from afterword.transcripts import read_transcript

from support import transcripts
from support.endpoint import endpoint


def facts_kept(data: Path) -> None:
    scores: dict[str, list[bool]] = {
        "Afterword, extractive": [],
        "Last 10,000 characters": [],
        "Head and tail, 16,000": [],
    }
    for path, facts in coding_sessions(data):
        with scratch():
            notes = _notes(afterword("consolidate", path))
        whole = "\0".join(message.text for message in read_transcript(path).messages if message.role != "tool")
        cuts = (whole[-10_000:], f"{whole[:9600]}\0{whole[-6400:]}")
        # For a baseline, a whole message counts as one note, which is generous.
        for kept, texts in zip(scores.values(), (notes, *(cut.split("\0") for cut in cuts)), strict=True):
            kept += [holds(fact, texts) for fact in facts]
    for name, kept in scores.items():
        report(name, f"{mean(kept):.2f} ({sum(kept)} of {len(kept)})")


def consolidation(data: Path) -> None:
    with scratch():
        report("All transcripts, extractive", f"{timed(afterword, 'consolidate', data / 'rollouts') / 1000:.1f} s")
        report(
            "Unchanged rerun",
            f"{percentile(timed(afterword, 'consolidate', data / 'rollouts') for _ in range(5)) / 1000:.2f} s",
        )
    with scratch() as root, endpoint(lambda prompt: '{"notes": [], "outdated": []}') as server:
        copy = root / "session.jsonl"
        original = coding_sessions(data)[0][0].read_text(encoding="utf-8")
        turn = [
            {"type": "message", "message": {"role": role, "content": "One more thing."}}
            for role in ("user", "assistant")
        ]
        for label, text in (
            ("First run", original),
            ("Unchanged", original),
            ("One more turn", original + transcripts.as_lines(turn)),
        ):
            copy.write_text(text, encoding="utf-8")
            server.prompts.clear()
            afterword("consolidate", copy, "--model", f"{server.url}#counter")
            maps = sum("<conversation>" in prompt for prompt in server.prompts)
            report(f"{label}, with a model", f"{maps} map calls, {len(server.prompts) - maps} reduce calls")


def reading(data: Path) -> None:
    files = sorted((data / "rollouts").glob("*/*"))
    elapsed = percentile(timed(lambda: [read_transcript(file) for file in files]) for _ in range(7))
    report("Reading the transcripts", f"{sum(file.stat().st_size for file in files) / elapsed / 1000:.0f} MB/s")
    with scratch() as root:
        path = _write_gigabyte(root / "huge.jsonl")
        seconds, peak = in_fresh_process(_consolidate_and_weigh, path)
        report(f"Consolidating {path.stat().st_size / 1e9:.2f} GB", f"{seconds:.1f} s, {peak:.0f} MB at peak")


def llama(data: Path) -> None:
    from support.tiny_model import smollm

    path, facts = coding_sessions(data)[3]
    for model in ("extractive", str(smollm())):
        with scratch():
            seconds = timed(afterword, "consolidate", path, "--model", model) / 1000
            result = afterword("consolidate", path, "--model", model)
            kept = sum(holds(fact, _notes(result)) for fact in facts)
            report(result["sessions"][0]["engine"], f"{path.name}: {seconds:.0f} s, {kept} of {len(facts)} facts kept")


def redaction(data: Path) -> None:
    """These transcripts hold no live credential, so every mask counts as a false alarm."""
    said = [
        message.text for file in sorted((data / "rollouts").glob("*/*")) for message in read_transcript(file).messages
    ]
    raw = [text for file in sorted((data / "rollouts").glob("*/*.jsonl")) for text in _strings(file)]
    for label, texts in (("What would be stored", said), ("Every string, tool output included", raw)):
        masks = [redact(text).count(MASK) - text.count(MASK) for text in texts]
        size = sum(map(len, texts)) / 1e6
        report(label, f"{sum(masks)} masks in {size:.1f} MB; {sum(map(bool, masks))} of {len(texts):,} texts touched")


def _notes(result: dict[str, list[dict[str, str]]]) -> list[str]:
    """Without their sources, whose dates and numbers could match a fact by accident."""
    digest = Path(result["sessions"][0]["digest"]).read_text(encoding="utf-8")
    return re.findall(r"^- (.*) \[[^\]]*\]$", digest, re.M)


def _strings(file: Path) -> set[str]:
    return {
        json.loads(text)
        for text in re.findall(r'"(?:[^"\\]|\\.)*+"', file.read_text(encoding="utf-8"))
        if len(text) > 40
    }


def _write_gigabyte(path: Path) -> Path:
    """Half is tool output. The rest is two archives on one line each: one a single string, one many small ones."""
    output = "ok  \tgithub.com/example/pkg\t0.412s\n" * 7000
    with path.open("w", encoding="utf-8") as file:
        file.write(transcripts.as_lines(transcripts.pi([])))
        for step in range(0, 6000, 3):
            said = [(step, "user", f"Run suite {step} and report what fails."), (step + 1, "toolResult", output)]
            said.append((step + 2, "assistant", f"Suite {step} failed once because the cache was cold."))
            file.write(transcripts.as_lines(transcripts.pi_entry(*each) for each in said))
        for opening, piece, closing in (
            ('"', "QUJD" * 250_000, '"'),
            ("[", f'{{"text": "{"x" * 987}"}},' * 1000, "0]"),
        ):
            file.write(f'{{"type": "compaction", "preserveData": {{"archive": {opening}')
            file.writelines(piece for _ in range(250))
            file.write(f"{closing}}}}}\n")
    return path


def _consolidate_and_weigh(path: Path) -> tuple[float, float]:
    from afterword.cli.app import app

    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        return timed(app.main, ["consolidate", str(path)], standalone_mode=False) / 1000, peak_megabytes()
