"""`LOG_FORMAT=json`: log records, and all else that Python prints, as one object a line."""

import atexit
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from json import dumps
from pathlib import Path
from typing import Any, TextIO

from podllm.system.logs import JSON_LOGS, current_request_id, hide_secrets, redact_values

_CONFIG_VARIABLE = "VLLM_LOGGING_CONFIG_PATH"
_VLLM_CONFIG = Path(__file__).with_name("json_logs_for_vllm.json")
_plain = logging.Formatter()


def use_json_logs(environ: Mapping[str, str] = os.environ) -> None:
    """Log JSON in this process and its children. Call it before vLLM is imported."""
    os.environ[JSON_LOGS] = "1"
    if environ.get("VLLM_CONFIGURE_LOGGING") != "0" and not environ.get(_CONFIG_VARIABLE):
        # vLLM applies this file again in each of its processes, spawned ones too.
        os.environ[_CONFIG_VARIABLE] = str(_VLLM_CONFIG)
    logging.getLogger("podllm").handlers = [JsonHandler()]
    logging.lastResort = JsonHandler(logging.WARNING)


class JsonHandler(logging.Handler):
    """Writes to standard error. Making one also turns what is printed into JSON."""

    def __init__(self, level: int = logging.NOTSET) -> None:
        super().__init__(level)
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            with suppress(AttributeError, TypeError):
                if not isinstance(stream.write, _Printed):
                    stream.write = _Printed(stream, name)
                    hide_secrets()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {
                "level": record.levelname,
                "logger": record.name,
                **getattr(record, "podllm_fields", {}),
                "message": record.getMessage(),
            }
            if record.exc_info and record.exc_info[0]:
                fields["exception"] = _plain.formatException(record.exc_info)
            _write(sys.stderr, fields)
        except Exception:
            self.handleError(record)


class _Printed:
    """Stands in for a stream's `write`. A text waits for the end of its line."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream = stream
        self._name = name
        self._thread = threading.local()
        atexit.register(self, "\n")

    def __call__(self, text: str) -> int:
        lines, _, rest = (getattr(self._thread, "rest", "") + text).rpartition("\n")
        self._thread.rest = rest.rpartition("\r")[2]  # A progress bar overwrites its line.
        if lines.strip():
            _write(self._stream, {"logger": self._name, "message": lines.strip("\r\n")})
        return len(text)


def _write(stream: TextIO, fields: dict[str, Any]) -> None:
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "level": None,
        "process": multiprocessing.current_process().name,
        "pid": os.getpid(),
    }
    if request_id := current_request_id.get():
        fields = {"request_id": request_id} | fields
    entry |= redact_values(fields)
    type(stream).write(stream, dumps(entry, default=str) + "\n")
    stream.flush()
