"""A small agent loop with memory, and a swap in the middle. It needs no key: `ask_model` is a stand-in."""

import tempfile

from afterword import Memory, Session


def ask_model(system: str, prompt: str, tools: list[dict[str, object]]) -> str | tuple[str, dict[str, str]]:
    """Put your own model call here. It returns a reply, or a tool's name and arguments."""
    if tools and prompt.startswith("Remember: "):
        return "retain", {"text": prompt.removeprefix("Remember: ")}
    remembered = [line for line in system.splitlines() if line.startswith("- ")]
    return f"From memory: {remembered[0][2:]}" if remembered else "I have nothing on that."


def respond(session: Session, prompt: str) -> str:
    if prompt.startswith("/memory"):
        return session.command(prompt)
    turn = session.before_turn(prompt)
    tools = [tool.for_openai() for tool in turn.tools]
    reply = ask_model(f"You are a helpful assistant.\n\n{turn.system_prompt}", prompt + turn.context, tools)
    if not isinstance(reply, str):
        reply = session.call_tool(*reply)  # A real loop would hand this back to the model.
    session.after_turn(prompt, reply)
    return reply


CONVERSATIONS = {
    "monday": ["How do we deploy?", "/memory use local", "Remember: We deploy with Nomad."],
    "tuesday": ["How do we deploy?", "/memory use off", "How do we deploy?"],
}

with tempfile.TemporaryDirectory() as home, Memory.open(home=home, backend="off") as memory:
    memory.subscribe(lambda backend: print(f"(swapped to {backend})"))
    for day, prompts in CONVERSATIONS.items():
        with memory.session(day) as session:
            for prompt in prompts:
                print(f"{day}> {prompt}")
                print(respond(session, prompt))
