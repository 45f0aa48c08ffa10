"""One thin module a host. `pydantic_ai`, `openai_agents` and `langchain` are public; the CLI runs the rest."""
