"""Settles vLLM's parser options: the operator's own, and the model's for the rest."""

import logging
from typing import Any

from vllm.parser.response_template import resolve_response_template
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.hf import resolve_chat_template
from vllm.tokenizers.registry import cached_tokenizer_from_config, tokenizer_args_from_config

from podllm.engine.options import AUTO, Choice, EngineOptions, Parsers
from podllm.engine.start.options.parser import cli_args
from podllm.engine.start.parsers.cache import detect_once
from podllm.engine.start.parsers.detect import BUILT_IN, HARMONY, ChatFormat
from podllm.engine.start.parsers.samples import TOOLS
from podllm.models.files import is_mistral_format
from podllm.models.locate import ResolvedModel
from podllm.system.processes import in_fork

logger = logging.getLogger(__name__)

_GPT_OSS = "gpt_oss"


def choose_parsers(engine: EngineOptions, config: Any, model: ResolvedModel) -> None:
    """Set `engine.parsers` and vLLM's options for them. `config` is vLLM's `ModelConfig`."""
    args = engine.args
    wanted = Parsers(_wanted_tool_parser(engine), _wanted_reasoning_parser(engine, config))
    try:
        # vLLM would remember that the folder has no weights in Mistral's format.
        apart = model.pending and is_mistral_format(model.weights)
        found = (
            in_fork(lambda: _find(wanted, args, config)) if apart else _find(wanted, args, config)
        )
    except Exception as error:  # A tokenizer, a template and a plugin are anybody's code.
        logger.debug("The search for parsers failed.", exc_info=True)
        cause = (str(error).strip() or repr(error)).splitlines()[-1].rstrip(".")
        found = wanted.without_search(f"the search for one failed ({cause})")
        engine.findings.warn(
            f"The model's tool and reasoning formats could not be worked out: {cause}."
        )
    _report(engine, wanted, found)

    # With both options set, the operator gets vLLM's own behaviour.
    engine.confines_tool_parser = wanted.tool.name == AUTO or not args.enable_auto_tool_choice
    engine.parsers = found
    args.tool_call_parser, args.enable_auto_tool_choice = found.tool.name, bool(found.tool.name)
    if found.tool.name and not found.shows_tools:
        # Only the constraint can then tell the model of a forced call's parameters.
        engine.default("tool_strict_level", "parameter")
    if wanted.reasoning.name == AUTO:
        args.reasoning_parser = found.reasoning.name or ""


def _find(wanted: Parsers, args: Any, config: Any) -> Parsers:
    """Load the tokenizer, which the engine reuses, and detect the parsers."""
    if config.runner_type != "generate" or config.skip_tokenizer_init:
        return wanted.without_search("the model does not chat")
    tokenizer = cached_tokenizer_from_config(config)
    return detect_once(wanted, _chat_format(args, config, tokenizer), tokenizer)


def _report(engine: EngineOptions, wanted: Parsers, found: Parsers) -> None:
    named = wanted.tool.name not in (None, AUTO)
    if engine.args.enable_auto_tool_choice and not found.tool.name:
        engine.findings.error(
            f"{engine.source('enable_auto_tool_choice')} requires TOOL_CALL_PARSER to name this "
            f"model's parser, since {found.tool.why}."
        )
    elif named and not found.tool.name:
        engine.findings.warn(f"{engine.source('tool_call_parser')} is not used: {found.tool.why}.")
    elif named and not found.shows_tools:
        engine.findings.warn(
            f"{engine.source('tool_call_parser')} is set, but the chat template has no place for "
            "tools, so only a call that tool_choice forces works. Set a CHAT_TEMPLATE with one."
        )
    for kind, choice in (("Tool call", found.tool), ("Reasoning", found.reasoning)):
        logger.info("%s parser: %s, since %s.", kind, choice.name or "none", choice.why)


def _wanted_tool_parser(engine: EngineOptions) -> Choice:
    if "enable_auto_tool_choice" in engine.given and not engine.args.enable_auto_tool_choice:
        return Choice(None, f"{engine.source('enable_auto_tool_choice')} is false")
    return _given(engine, "tool_call_parser") or Choice(AUTO, "")


def _wanted_reasoning_parser(engine: EngineOptions, config: Any) -> Choice:
    if given := _given(engine, "reasoning_parser"):
        return given
    if name := engine.args.structured_outputs_config.reasoning_parser:
        return Choice(name, f"{engine.source('structured_outputs_config')} names it")
    if config.hf_config.model_type == _GPT_OSS:
        return Choice(BUILT_IN[HARMONY][1], "vLLM always uses it for gpt-oss")
    return Choice(None, "REASONING_PARSER is not set (auto finds one)")


def _given(engine: EngineOptions, option: str) -> Choice | None:
    name = getattr(engine.args, option) or ""
    if name.lower() == AUTO:
        return Choice(AUTO, "")
    return Choice(name, f"{engine.source(option)} names it") if name else None


def _chat_format(args: Any, config: Any, tokenizer: Any) -> ChatFormat:
    model_type = config.hf_config.model_type
    values = cli_args.resolve_default_chat_template_kwargs(args)
    mode = HARMONY if model_type == _GPT_OSS else tokenizer_args_from_config(config)[0]
    if mode == "cohere":
        mode = f"cohere {values['cohere_format']}"
    if mode in BUILT_IN:
        return ChatFormat(model_type, built_in=mode)
    own = load_chat_template(args.chat_template)
    ends = config.try_get_generation_config().get("eos_token_id") or []
    return ChatFormat(
        model_type,
        template=resolve_chat_template(tokenizer, own, TOOLS, model_config=config),
        template_values=values,
        # The operator's template may ask the model for another format than it declares.
        declared=None if own else resolve_response_template(tokenizer),
        end_tokens=[tokenizer.eos_token_id, *([ends] if isinstance(ends, int) else ends)],
    )
