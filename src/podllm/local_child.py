"""The process behind a local Generator; `podllm.client.local` is the other side.

Its arguments are the parent's id and a socket's path. It reads its settings as JSON from standard
input, and writes lines to standard output: `ready`, and the error that ended it.
"""

import json
import os
import sys

from podllm.errors import PodllmError
from podllm.processes import die_with_parent


def main() -> None:
    parent_pid, socket_path = sys.argv[1:]
    die_with_parent(int(parent_pid))
    variables = json.load(sys.stdin)
    # Whatever else is printed goes to standard error, and so stays out of the caller's output.
    with open(os.dup(1), "w", buffering=1) as reports:
        os.dup2(2, 1)

        from podllm import boot
        from podllm.endpoint import Address

        try:
            boot.serve(
                variables,
                Address(socket_path=socket_path),
                on_ready=lambda: print("ready", file=reports),
            )
        except PodllmError as error:
            print(error.text(), file=reports)
            sys.exit(1)


if __name__ == "__main__":
    main()
