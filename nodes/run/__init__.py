"""A node's run, the life of its prompt, and the record of both."""
