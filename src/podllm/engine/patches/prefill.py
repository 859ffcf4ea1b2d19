"""Has /v1/messages continue a last assistant message, which no field of its body can ask for."""

from typing import Any

from podllm.system.patching import wrap


def continue_prefills(serving: Any) -> None:
    def convert(original: Any, *args: Any, **options: Any) -> Any:
        chat = original(*args, **options)
        last = chat.messages[-1] if chat.messages else {}
        if last.get("role") == "assistant" and last.get("content") and not last.get("tool_calls"):
            chat.add_generation_prompt, chat.continue_final_message = False, True
        return chat

    wrap(serving, "to_chat_completion_request", convert, "continue an assistant's message")
