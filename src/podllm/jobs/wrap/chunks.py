"""Finds the texts in each shape of chunk, and keeps their copies in line."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from podllm.jobs.texts import TextView, objects

Chunk = dict[str, Any]

_BLOCKS = {
    **dict.fromkeys(("text", "text_delta", "output_text"), ("text", "assistant")),
    **dict.fromkeys(("thinking", "thinking_delta"), ("thinking", "reasoning")),
    "reasoning_text": ("text", "reasoning"),
    "response.output_text.delta": ("delta", "assistant"),
    "response.reasoning_text.delta": ("delta", "reasoning"),
}
"""By the `type` of a block or an event: the key of its text, and whose that is."""
_REPEATS = {"response.output_text.done": "assistant", "response.reasoning_text.done": "reasoning"}


def answer_texts(chunk: object) -> Iterator[TextView]:
    """Find a chunk's texts by its own form, since a wrap may ask for another shape of answer."""
    if not isinstance(chunk, dict):
        return
    for choice in objects(chunk.get("choices")):
        yield from _choice_texts(choice)
    yield from _block_texts([chunk, chunk.get("delta"), *objects(chunk.get("content"))])
    yield from _item_texts(chunk.get("output"))


def _block_texts(blocks: object) -> Iterator[TextView]:
    for block in objects(blocks):
        key, role = _BLOCKS.get(str(block.get("type")), (None, ""))
        if key and isinstance(block.get(key), str):
            yield TextView(block, key, role, 0)


def _item_texts(items: object) -> Iterator[TextView]:
    for item in objects(items):
        yield from _block_texts(item.get("content"))


def _choice_texts(choice: Chunk) -> Iterator[TextView]:
    index = choice.get("index", 0)
    message = objects([choice.get("message"), choice.get("delta"), choice])[0]
    roles = {"reasoning": "reasoning", "content": "assistant"}
    keys = [key for key in roles if isinstance(message.get(key), str)]
    for key in keys:
        yield TextView(message, key, roles[key], index, partial(_copy_part, message, key))
    if not keys and isinstance(choice.get("text"), str):
        yield TextView(choice, "text", "assistant", index, lambda *_: _copy_text(choice))


def _copy_part(holder: Chunk, key: str, old: str, new: str) -> None:
    if key == "reasoning" and "reasoning_content" in holder:
        holder["reasoning_content"] = new
    if isinstance(raw := holder.get("text"), str):  # A native choice has both parts in it.
        before, found, after = (raw.partition if key == "reasoning" else raw.rpartition)(
            old or "\0"
        )
        parts = (holder.get(name) or "" for name in ("reasoning", "content"))
        holder["text"] = before + new + after if found else "".join(parts)
        _copy_text(holder)


def _copy_text(choice: Chunk) -> None:
    if "tokens" in choice:
        choice["tokens"] = [choice["text"]]


class SentTexts:
    """Rewrites the closing events of a `/v1/responses` stream to repeat what was sent."""

    def __init__(self) -> None:
        self._sent: dict[str, dict[object, list[str]]] = defaultdict(lambda: defaultdict(list))
        """By role and output item."""

    def follow(self, event: object) -> None:
        if not isinstance(event, dict) or not (kind := str(event.get("type"))).startswith("resp"):
            return
        item = event.get("output_index")
        if kind.endswith(".delta"):
            for piece in _block_texts([event]):
                self._sent[piece.role][item].append(piece.text)
        elif kind in _REPEATS:
            event["text"] = "".join(self._sent[_REPEATS[kind]][item])
        elif kind.endswith(".done"):
            for repeat in (*_block_texts([event.get("part")]), *_item_texts([event.get("item")])):
                repeat.text = "".join(self._sent[repeat.role][item])
        elif isinstance(response := event.get("response"), dict):
            self._rewrite_whole(list(_item_texts(response.get("output"))))

    def _rewrite_whole(self, repeats: list[TextView]) -> None:
        """Fill in the whole response, which vLLM parses again and may divide into fewer items."""
        for role in {repeat.role for repeat in repeats}:
            sent = ["".join(pieces) for pieces in self._sent[role].values()]
            *others, last = [repeat for repeat in repeats if repeat.role == role]
            for repeat in others:
                repeat.text = sent.pop(0) if sent else ""
            last.text = "".join(sent)
