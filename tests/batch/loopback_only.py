"""`python -m tests.batch.loopback_only ARGS` is `python ARGS` with no network but loopback.

Ray queries cloud metadata addresses when it starts, so every test starts it through this.
"""

import os
import secrets
import subprocess
import sys

_UNSHARE = [
    *("unshare", "--net", *(["--map-root-user"] if os.getuid() else [])),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]


def obstacle():
    """Why no such namespace can be made here, or None."""
    try:
        trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return (trial.stderr.strip() or "unshare failed") if trial.returncode else None


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # Or Ray saves one in the home folder.
    os.execvp(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.argv[1:]])
