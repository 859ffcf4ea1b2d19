"""Refuses a field that nothing would read, though its sender counts on it.

Any other unknown field passes, since clients send labels, and samplers that vLLM lacks.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.fields.names import one_edit_away

STATELESS = "Workers share no state, so send the whole conversation, and wait for the answer."
FOR_THE_MODEL = {
    "extra_body": "It is an argument of the Python clients. Put its fields beside the others.",
    "enable_thinking": "Put it in chat_template_kwargs.",
    "images": "Put each among the parts of a message's content.",
    **dict.fromkeys(("system", "system_prompt"), "Send it as a message with the role system."),
}
"""What to do instead, for names that are hardly a caller's own in any shape of job."""

_MOST_COMPARED = 200
_SHORTEST_GUESSED = 6  # top_a is a sampler of its own, and no slip for top_k.


def refuse_unread(
    given: Mapping[str, Any], read: Collection[str], advice: Mapping[str, str], place: str
) -> None:
    """Refuse a field that has `advice` and a value, or is a near miss of an absent one."""
    if not (unknown := [name for name in given if name not in read]):
        return
    for name in unknown:
        if name in advice and given[name]:
            raise InvalidRequest(f"{name} is not read in {place}. {advice[name]}", name)
    absent = {_plain(name): name for name in sorted(read) if name not in given}
    guessable = [name for name in absent.values() if len(name) >= _SHORTEST_GUESSED]
    for name in unknown[:_MOST_COMPARED]:
        meant = absent.get(_plain(name[:100])) or one_edit_away(name, guessable)
        if meant and name not in advice:
            raise InvalidRequest(f"{show(name)} is not a field of {place}. Is it {meant}?", name)


def unsupported(path: str, kind: object, advice: str) -> InvalidRequest:
    """Return the refusal of a block, an item or a tool."""
    return InvalidRequest(f"{path} of type {show(kind)} cannot be used here. {advice}", path)


def _plain(name: str) -> str:
    """Reduce a name to what `topP`, `top-p` and `top_p`, or `stops` and `stop`, have in common."""
    return re.sub(r"[\W_]", "", name.lower()).removesuffix("s")
