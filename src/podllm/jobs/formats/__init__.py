"""The two formats of a job. Each reads an input into a `Request`, and writes its chunks."""
