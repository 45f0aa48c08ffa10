"""Documents on a Hindsight server, as Afterword and other clients write them, and a stand-in for its extractor."""

import json
import re

from afterword._text.strings import fingerprint

_LABEL = re.compile(r"(?:\A|\n)\[[^\]\n]*\]: ")


def messages_in(document_id, text, metadata=None):
    """The texts in a document, read without Afterword's parser."""
    text = (metadata or {}).get("held") or text
    return _LABEL.split(text)[1:] if re.search(r"^afterword:.*:g[\w-]+$", document_id) else [text]


def extracted_facts(prompt):
    """The model's reply: one fact for each line that has a long word, reworded so that it is not the stored text."""
    lines = (_LABEL.sub("", line) for line in prompt.partition("\nContent:\n")[2].splitlines())
    unknown = dict.fromkeys(("when", "where", "who", "why"), "N/A")
    said = [line[:200] for line in lines if re.search(r"\w{5}", line)]
    return json.dumps({"facts": [{"what": f"It was said: {line}", "fact_type": "world", **unknown} for line in said]})


def released_item(record, scope):
    """A record as release 0.1.0 sent it, with default settings: one document for each message or note."""
    tags = [] if record.everywhere else [f"project:{key}" for key in (scope.remote, scope.key) if key]
    owner = "all" if record.everywhere else scope.remote or scope.key
    session = record.session if record.kind == "turn" else None
    metadata = {"id": record.id, "kind": record.kind, "at": record.at.isoformat()}
    metadata |= {"speaker": record.speaker, "session_id": record.session, "ref": record.ref}
    context = ["afterword", record.speaker and f"said by {record.speaker}", session and f"in session {session}"]
    item = {
        "content": record.text,
        "document_id": f"afterword:{owner}:s{fingerprint(session, length=12)}:r{fingerprint(record.id)}",
        "timestamp": record.at.isoformat(),
        "metadata": {key: value for key, value in metadata.items() if value},
        "tags": tags,
        "context": ", ".join(filter(None, context)),
    }
    return item | {"tags": [*tags, f"session:{session}"], "observation_scopes": [tags[:1]]} if session else item


def omp_item(text, project="api", session="omp-session"):
    """A session as omp sends it with its default scoping."""
    tags = [f"project:{project}"]
    return {
        "content": text,
        "document_id": session,
        "context": "omp",
        "metadata": {"session_id": session},
        "tags": tags,
    }
