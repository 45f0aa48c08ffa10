"""The chat routes of examples/service.py, with mem0 as the memory. It runs in the peers' own environment."""

import logging
import threading
from typing import Annotated, Any

from fastapi import FastAPI, Header
from peer import mem0_memory
from pydantic import BaseModel

logging.disable(logging.WARNING)
app = FastAPI()
memory = mem0_memory()
lock = threading.Lock()  # mem0's embedded Qdrant is for one thread of one process.
started: set[tuple[str, str]] = set()
User = Annotated[str, Header()]
REPLY = "Thank you, I have noted that."


class Message(BaseModel):
    text: str


@app.post("/conversations/{conversation}")
def chat(conversation: str, message: Message, x_user: User) -> dict[str, Any]:
    """It searches on a conversation's first turn only, as Afterword does by default."""
    turn = [{"role": "user", "content": message.text}, {"role": "assistant", "content": REPLY}]
    with lock:
        hits = []
        if (x_user, conversation) not in started:
            started.add((x_user, conversation))
            hits = memory.search(message.text, top_k=8, filters={"user_id": x_user})["results"]
        memory.add(turn, user_id=x_user, infer=False)
    return {"text": REPLY, "recalled": [{"text": hit["memory"]} for hit in hits], "degraded": False}


@app.post("/conversations/{conversation}/end", status_code=204)
def end_conversation(conversation: str, x_user: User) -> None:
    started.discard((x_user, conversation))


@app.delete("/me", status_code=204)
def erase(x_user: User) -> None:
    with lock:
        memory.delete_all(user_id=x_user)
    started.difference_update([each for each in started.copy() if each[0] == x_user])
