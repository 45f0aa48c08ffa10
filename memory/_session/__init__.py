"""One conversation: capturing its turns, recalling for it, and its tools and commands."""
