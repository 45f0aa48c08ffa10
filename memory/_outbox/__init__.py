"""outbox.db: the queue of writes, their delivery, and the state that processes share."""
