"""What reading and digesting transcripts costs."""

from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

from harness import afterword, in_fresh_process, peak_megabytes, percentile, report, scratch, timed

from afterword.transcripts import read_transcript

from support import transcripts


def consolidation(data: Path) -> None:
    with scratch():
        report("All transcripts, with no model", f"{timed(afterword, 'consolidate', data / 'rollouts') / 1000:.1f} s")
        report(
            "Unchanged rerun",
            f"{percentile(timed(afterword, 'consolidate', data / 'rollouts') for _ in range(5)) / 1000:.2f} s",
        )


def reading(data: Path) -> None:
    files = sorted((data / "rollouts").glob("*/*"))
    elapsed = percentile(timed(lambda: [read_transcript(file) for file in files]) for _ in range(7))
    report("Reading the transcripts", f"{sum(file.stat().st_size for file in files) / elapsed / 1000:.0f} MB/s")
    with scratch() as root:
        path = _write_gigabyte(root / "huge.jsonl")
        seconds, peak = in_fresh_process(_consolidate_and_measure, path)
        report(f"Consolidating {path.stat().st_size / 1e9:.2f} GB", f"{seconds:.1f} s, {peak:.0f} MB at peak")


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


def _consolidate_and_measure(path: Path) -> tuple[float, float]:
    from afterword.cli.app import app

    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        return timed(app.main, ["consolidate", str(path)], standalone_mode=False) / 1000, peak_megabytes()
