"""A chat service in which each user has a memory that they can list, export and erase.

`make service` starts it, and docs/services.md takes it from one machine to many.
"""

import argparse
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from afterword import AfterwordError, AsyncMemory, Entry, Hit, InputError


class Message(BaseModel):
    text: str


class Remembered(BaseModel):
    id: str
    text: str
    speaker: str | None
    at: datetime | None


class Stored(Remembered):
    kind: str  # "turn" for a message, and otherwise the kind of a note, which may have been made from one


class Reply(BaseModel):
    text: str
    recalled: list[Remembered]
    degraded: bool


class Health(BaseModel):
    backend: str
    queued: int
    set_aside: int


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # The project has a name, so memory does not depend on the folder that a release is deployed to.
    async with AsyncMemory.open(project="shop", settings={"memories": {"profile": "assistant"}}) as memory:
        app.state.memory = memory
        yield


app = FastAPI(lifespan=lifespan)


async def users_memory(request: Request, x_user: Annotated[str, Header()]) -> AsyncMemory:
    """Anyone can send this header. In a real service, take the id from your login."""
    memory: AsyncMemory = request.app.state.memory
    return memory.for_user(x_user)


UsersMemory = Annotated[AsyncMemory, Depends(users_memory)]


async def ask_model(system_prompt: str, context: str, message: str) -> str:
    """Put your model here. agent_loop.py shows how to give it the memory tools too."""
    return "Thank you, I have noted that."


@app.post("/conversations/{conversation}")
async def chat(conversation: str, message: Message, memory: UsersMemory) -> Reply:
    session = memory.session(conversation)
    turn = await session.before_turn(message.text)
    reply = await ask_model(turn.system_prompt, turn.context, message.text)
    await session.after_turn(message.text, reply)
    return Reply(text=reply, recalled=list(map(remembered, turn.hits)), degraded=turn.degraded)


@app.post("/conversations/{conversation}/end", status_code=204)
async def end_conversation(conversation: str, memory: UsersMemory) -> None:
    """Optional. Without it, the last turns are processed in the user's next conversation, or in ten minutes."""
    await memory.session(conversation).aclose()


@app.get("/briefing")
async def briefing(memory: UsersMemory) -> Response:
    return Response(await memory.briefing(), media_type="text/markdown")


@app.get("/memories")
async def list_memories(
    memory: UsersMemory, offset: int = 0, limit: Annotated[int, Query(le=200)] = 50
) -> list[Stored]:
    entries = await memory.list(newest_first=True, offset=offset, limit=limit)
    return [Stored(**remembered(each).model_dump(), kind=each.kind) for each in entries]


@app.delete("/memories/{id}", status_code=204)
async def forget(id: str, memory: UsersMemory) -> None:
    if not await memory.forget(id):
        raise HTTPException(404, "You have no memory with that id.")


@app.get("/export")
async def export(memory: UsersMemory) -> Response:
    return Response("".join(f"{line}\n" for line in await memory.export()), media_type="application/jsonl")


@app.delete("/me", status_code=204)
async def erase(memory: UsersMemory) -> None:
    await memory.erase()


@app.get("/health")
async def health(request: Request) -> Health:
    """The queue is this instance's, for all its users."""
    status = await request.app.state.memory.status()
    return Health(backend=status.backend, queued=status.queued, set_aside=len(status.set_aside))


@app.exception_handler(AfterwordError)
async def report_error(request: Request, error: AfterwordError) -> JSONResponse:
    if isinstance(error, InputError):
        return JSONResponse({"detail": str(error)}, 422)
    # The other errors name paths and servers, which are not for the user to see.
    logging.getLogger("service").error("%s", error)
    return JSONResponse({"detail": "Memory is unavailable. Try again later."}, 503)


def remembered(found: Hit | Entry) -> Remembered:
    return Remembered(id=found.id, text=found.text, speaker=found.speaker, at=found.at)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    # The file chooses the backend, and not the code, so that `afterword use` can move the running service.
    config = Path(os.environ.setdefault("AFTERWORD_HOME", "data"), "config.yml")
    if not config.exists():
        config.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        config.touch(mode=0o600)
        config.write_text("memory:\n  backend: local\nmemories:\n  profile: assistant\n")
    uvicorn.run("service:app", app_dir=str(Path(__file__).parent), port=options.port, workers=options.workers)
