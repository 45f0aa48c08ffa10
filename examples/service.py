"""A chat service in which each user has a memory that they can list, export and erase.

pip install fastapi uvicorn
AFTERWORD_HOME=./data AFTERWORD_BACKEND=local uvicorn service:app --app-dir examples --workers 2

curl localhost:8000/conversations/monday -H 'X-User: ana' --json '{"text": "I am allergic to nuts."}'
curl localhost:8000/conversations/friday -H 'X-User: ana' --json '{"text": "Can I eat a nut bar?"}'
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Annotated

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


class Reply(BaseModel):
    text: str
    recalled: list[Remembered]
    degraded: bool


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
    """Optional. Without it, the last turns are sent on when the user's next conversation starts, or in ten minutes."""
    await memory.session(conversation).aclose()


@app.get("/briefing")
async def briefing(memory: UsersMemory) -> Response:
    return Response(await memory.briefing(), media_type="text/markdown")


@app.get("/memories")
async def list_memories(
    memory: UsersMemory, offset: int = 0, limit: Annotated[int, Query(le=200)] = 50
) -> list[Remembered]:
    return list(map(remembered, await memory.list(newest_first=True, offset=offset, limit=limit)))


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


@app.exception_handler(AfterwordError)
async def report_error(request: Request, error: AfterwordError) -> JSONResponse:
    if isinstance(error, InputError):
        return JSONResponse({"detail": str(error)}, 422)
    # The other errors name paths and servers, which are not for the user to see.
    logging.getLogger("service").error("%s", error)
    return JSONResponse({"detail": "Memory is unavailable. Try again later."}, 503)


def remembered(found: Hit | Entry) -> Remembered:
    return Remembered(id=found.id, text=found.text, speaker=found.speaker, at=found.at)
