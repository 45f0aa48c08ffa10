"""Turn a record in the user's role into messages, each with its origin."""

from collections.abc import Sequence

from afterword._text.injected import origin_of, typed_by_user, unknown_wrappers
from afterword._types import Origin
from afterword.transcripts.model import Message, Transcript, blocks_of, is_known_block, text_messages, texts_of


def prompts(
    transcript: Transcript,
    content: object,
    at: object,
    ref: str | None = None,
    *,
    origin: Origin = "user",
    block_origins: Sequence[Origin | None] = (),
) -> list[Message]:
    """One message for each origin in the content, since a host may put its own blocks beside the user's.

    `origin` is what the host's labels say of the whole record, and `block_origins` what they say of each block, where
    None is boilerplate. The text can show that the user did not type a block, but never that they did.
    """
    if content is None:
        transcript.count_unknown("prompt", "no-content")
    transcript.count_unknown_blocks(content)
    found: list[tuple[Origin, str]] = []
    for index, block in enumerate(blocks_of(content)):
        label = block_origins[index] if index < len(block_origins) else "user"
        text = typed_by_user("".join(texts_of(block)))
        if not label or not text:
            continue
        for tag in unknown_wrappers(text):
            transcript.count_unknown("tag", tag)
        clues: tuple[Origin, ...] = (label, origin, origin_of(text) if is_known_block(block) else "host")
        found.append((next((clue for clue in clues if clue != "user"), "user"), text))
    return [message for each, text in _joined(found) for message in text_messages("user", text, at, ref, each)]


def _joined(blocks: Sequence[tuple[Origin, str]]) -> list[tuple[Origin, str]]:
    """Join the blocks of each origin. A paste stays with the words typed around it, as it does in a hook's prompt."""
    has_typed = any(origin == "user" for origin, _ in blocks)
    texts: dict[Origin, list[str]] = {}
    for origin, text in blocks:
        texts.setdefault("user" if has_typed and origin == "pasted" else origin, []).append(text)
    return [(origin, "\n\n".join(parts)) for origin, parts in texts.items()]
