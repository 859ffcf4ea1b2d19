"""The variables that a command sees."""

import os


def read_environment() -> dict[str, str]:
    return dict(os.environ)
