"""One thin module for each framework: `pydantic_ai`, `openai_agents` and `langchain`. The CLI runs the private ones."""
