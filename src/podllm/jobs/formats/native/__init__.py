"""Native jobs: a prompt or messages in, chunks of choices out."""
