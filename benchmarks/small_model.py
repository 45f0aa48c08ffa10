"""What a model of 3B parameters adds to memory: through the usual prompts, and through narrow questions."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

from briefing import (
    REPLIES,
    _consolidate,
    _dropped,
    _keep,
    _memory_md,
    _notes_kept,
    _text_size,
    history,
    keys,
    score,
    scored,
    shown,
)
from harness import afterword, report

from afterword import Memory
from afterword._text.own_words import possible_rules
from afterword._text.sentences import all_sentences
from afterword._text.strings import one_line
from afterword.transcripts import read_transcript

_WINDOW = 4096
_SESSIONS, _LEAST_CHARS = 10, 500
_MORE_SENTENCES = 50  # from each history's other sessions, since short ones hold few wishes
_SHORTEST, _LONGEST_SENTENCE, _LONGEST_PASSAGE = 25, 200, 400  # characters of a candidate
_REASON = re.compile(r"\b(?:because|since|so|instead|rather than|otherwise|to avoid)\b", re.I)

# The candidate comes last, so that llama.cpp reads the rest of a question only once.
_WISH = """A user typed a sentence to a coding agent. Is it a lasting wish about how to work, which the agent should \
also follow on other tasks? An order for the task at hand, a question or a remark is not. Answer Yes or No.

"Rename the helper and move it to the utils folder." No
"I don't like long comments, keep them to one line." Yes
"The dialog should never close on a click outside it." No
"go ahead and open a pull request" No
"we use rebase here, not merge commits" Yes
"I think the second failure is unrelated." No

"""
_DECISION = """A coding agent wrote a passage. Does it state a lasting decision about the project's design together \
with its reason, which would help on a different task months later? A report of work done, a small fix, a status or \
an offer does not. Answer Yes or No.

"Fixed the typo in the header, so the page renders again. All tests pass." No
"Prices are stored as whole cents, because floats broke the totals." Yes
"I can also split this into two commits if you prefer." No
"Move the button to the left, since it overlapped the logo." No
"Workers poll the database instead of using a broker, so that one binary is enough to deploy." Yes

"""
Call = dict[str, Any]


def measure(data: Path) -> None:
    usual_prompts(data)
    narrow_questions(data)


def usual_prompts(data: Path) -> None:
    from support.tiny_model import smollm3

    for name, key in keys(data):
        with history(data, name, _WINDOW, data / "repositories" / name) as all_files:
            files = _shortest(all_files)
            afterword("consolidate", "--project", ".", *files)
            report(f"{name}, no model", scored(key, shown(f"{name}.short.no-model")))
            with _recorded() as calls, Memory.open(model=str(smollm3())) as memory, _dropped(f"{name}.small"):
                result = _consolidate(memory, files)
                _keep(f"{name}.small.notes.jsonl", "\n".join(memory.export(notes_only=True)))
            _keep(f"{name}.small.MEMORY.md", _memory_md())
            report(f"{name}, SmolLM3-3B", f"{scored(key, shown(f'{name}.small'))}, {_notes_kept(result)}")
            report(f"{name}, MEMORY.md", f"coverage {score(key, _memory_md())[0]:.2f}")
            report(f"{name}, cost", f"{_cost(calls)}, for {_text_size(files):,} characters")


def narrow_questions(data: Path) -> None:
    """The code picks short passages, and the model says which to keep word for word. Afterword does not do this."""
    from llama_cpp import Llama

    from support.tiny_model import smollm3

    llama = Llama(str(smollm3()), n_ctx=1024, n_threads=1, n_threads_batch=1, verbose=False)
    for name, key in keys(data):
        with history(data, name, _WINDOW) as all_files:
            files = _shortest(all_files)
            typed = _typed_sentences(files)
            others = sorted(_typed_sentences(all_files).items() - typed.items(), key=lambda each: _hash(each[0]))
            for label, question, candidates in (
                ("decisions", _DECISION, _agent_s_passages(files)),
                ("wishes", _WISH, typed),
                ("more-wishes", _WISH, dict(others[:_MORE_SENTENCES])),
            ):
                calls = [
                    _ask(llama, f'{question}"{text}"') | {"text": text, "source": source}
                    for text, source in candidates.items()
                ]
                _keep(f"{name}.{label}.json", json.dumps(calls, indent=1))
                kept = [call["text"] for call in calls if call["log_odds"] > 0]
                coverage = score(key, "\n".join(kept))[0]
                report(f"{name}, {label}", f"{len(kept)} kept, coverage {coverage:.2f}, {_cost(calls)}")


def _shortest(files: Sequence[Path]) -> list[Path]:
    sizes = {file: _text_size([file]) for file in files if not read_transcript(file).subagent}
    return sorted(sorted((file for file in sizes if sizes[file] >= _LEAST_CHARS), key=sizes.__getitem__)[:_SESSIONS])


def _typed_sentences(files: Sequence[Path]) -> dict[str, str]:
    """The sentences that the check would accept as a rule's quotation, each with its message."""
    return {
        sentence: message.text
        for transcript in map(read_transcript, files)
        for message in transcript.messages
        if message.role == message.origin == "user" and not (transcript.subagent or transcript.scripted)
        for sentence in all_sentences(possible_rules(message.text))
        if _SHORTEST <= len(sentence) <= _LONGEST_SENTENCE and not sentence.endswith((":", "?"))
    }


def _agent_s_passages(files: Sequence[Path]) -> dict[str, str]:
    """Commits with a body, and of each turn's last reply the end and any paragraph that seems to give a reason."""
    passages = {}
    for transcript in map(read_transcript, files):
        commits = [commit for message in transcript.messages if message.call for commit in message.call.commits]
        passages |= {"\n".join(each.split("\n\n")[:2]): each for each in commits if "\n" in each}
        said = [message for message in transcript.messages if not message.call]
        for reply, following in pairwise([*said, None]):
            if reply.role == "assistant" and (not following or following.role == "user"):
                *earlier, last = reply.text.split("\n\n")
                passages |= dict.fromkeys([*filter(_REASON.search, earlier), last], reply.text)
    return {one_line(text): source for text, source in passages.items() if _SHORTEST <= len(text) <= _LONGEST_PASSAGE}


def _ask(llama: Any, prompt: str) -> Call:
    """The log of the odds of Yes over No shows whether a stricter bar would help."""
    from llama_cpp import llama_get_logits_ith

    def ask() -> Call:
        messages = [{"role": "system", "content": "/no_think"}, {"role": "user", "content": prompt}]
        reply = llama.create_chat_completion(messages, max_tokens=1, temperature=0)
        (yes, no), logits = llama.tokenize(b"Yes") + llama.tokenize(b"No"), llama_get_logits_ith(llama.ctx, -1)
        return {"answer": reply["choices"][0]["message"]["content"], "log_odds": logits[yes] - logits[no]}

    return _once("question", [Path(llama.model_path).name, prompt], ask)


@contextmanager
def _recorded() -> Iterator[list[Call]]:
    """List Afterword's calls to llama.cpp, and run them on one thread."""
    from llama_cpp import Llama, llama_set_n_threads

    complete, calls = Llama.create_chat_completion, []

    def recorded(llama: Llama, messages: Any, **options: Any) -> Any:
        llama_set_n_threads(llama.ctx, 1, 1)
        request = [Path(llama.model_path).name, messages, options]
        call = _once("llama", request, lambda: {"messages": messages, "reply": complete(llama, messages, **options)})
        calls.append(call)
        return call["reply"]

    with patch.object(Llama, "create_chat_completion", recorded):
        yield calls


def _once(kind: str, request: object, ask: Callable[[], Call]) -> Call:
    """The answer and its CPU time. With REPLIES set, they are saved there, and the next run reads them back."""
    name = f"{kind}-{_hash(request)}.json"
    if REPLIES and (REPLIES / name).exists():
        return dict(json.loads((REPLIES / name).read_bytes()))
    started = time.thread_time()
    call = ask() | {"seconds": time.thread_time() - started}
    _keep(name, json.dumps(call, indent=1))
    return call


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _cost(calls: Sequence[Call]) -> str:
    return f"{len(calls)} calls, {sum(call['seconds'] for call in calls):,.0f} s of CPU"
