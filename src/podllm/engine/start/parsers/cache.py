"""Remembers what `detect` found, among vLLM's own caches, which the volume keeps."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import vllm
from pydantic import TypeAdapter
from vllm import envs
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from podllm.engine.options import Parsers
from podllm.engine.start.parsers.detect import ChatFormat, detect
from podllm.system.processes import Forked

_PARSERS = TypeAdapter(Parsers)
_MOST_SECONDS = 30


def detect_once(wanted: Parsers, chat: ChatFormat, tokenizer: Any) -> Parsers:
    file = _folder() / f"{_key(wanted, chat, tokenizer)}.json"
    with suppress(OSError, ValueError):
        return _PARSERS.validate_json(file.read_bytes())

    def search() -> Parsers:
        logging.disable()  # Parsers log an error for each sample that is not theirs.
        return detect(wanted, chat, tokenizer)

    # Encoding starts the tokenizer's threads, and a parser's imports may open CUDA.
    with Forked(search) as child:
        if not child.done(_MOST_SECONDS):
            raise TimeoutError(f"it took over {_MOST_SECONDS} s")
        found = child.result()
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(_PARSERS.dump_json(found))
    return found


def _folder() -> Path:
    return Path(envs.VLLM_CACHE_ROOT, "podllm-parsers")


def _key(wanted: Parsers, chat: ChatFormat, tokenizer: Any) -> str:
    markers = getattr(tokenizer, "added_tokens_decoder", None), tokenizer.max_token_id
    known = ToolParserManager.list_registered(), ReasoningParserManager.list_registered()
    method = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    facts = wanted, chat, markers, vllm.__version__, known, method
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
