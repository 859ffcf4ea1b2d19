"""The routes, the chat template and the parsers."""

import argparse
from pathlib import Path

import jinja2
from vllm.exceptions import VLLMValidationError
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from podllm.engine.options import AUTO, EngineOptions
from podllm.engine.start.options.parser import cli_args
from podllm.fields.names import hint
from podllm.jobs.routes import OFFERED

_BAD_ARGUMENTS = (TypeError, ValueError, VLLMValidationError)


def check_serving(engine: EngineOptions) -> None:
    for route in engine.settings.allowed_routes or ():
        if route not in OFFERED:
            engine.findings.error(
                f"ALLOWED_ROUTES has {route!r}, which is not offered.{hint(route, OFFERED)}"
            )
    _check_template(engine)
    _check_parsers(engine)
    # The template and the parsers have checks of their own, and podllm always collects statistics.
    rest = {**vars(engine.args), "chat_template": None, "disable_log_stats": False}
    rest["enable_auto_tool_choice"] = False
    try:
        cli_args.validate_parsed_serve_args(argparse.Namespace(**rest))
    except _BAD_ARGUMENTS as error:
        engine.findings.error(f"{engine.with_variable_names(str(error).removeprefix('Error: '))}.")


def _check_template(engine: EngineOptions) -> None:
    if engine.args.chat_template is None:
        return
    from transformers.utils.chat_template_utils import render_jinja_template
    from vllm.renderers.chat_utils import load_chat_template

    source = engine.source("chat_template")
    try:
        render_jinja_template([], chat_template=load_chat_template(engine.args.chat_template))
    except jinja2.TemplateSyntaxError as error:
        engine.findings.error(
            f"{source} is not valid Jinja. Fix line {error.lineno}: {error.message}"
        )
    except _BAD_ARGUMENTS:
        engine.findings.error(
            engine.given["chat_template"].refusal("a Jinja template or a file of one")
        )


def _check_parsers(engine: EngineOptions) -> None:
    tools, reasoning = ToolParserManager, ReasoningParserManager
    for name, plugin, manager, load in (
        ("tool_call_parser", "tool_parser_plugin", tools, tools.import_tool_parser),
        (
            "reasoning_parser",
            "reasoning_parser_plugin",
            reasoning,
            reasoning.import_reasoning_parser,
        ),
    ):
        if path := getattr(engine.args, plugin):
            try:
                load(path)
            except Exception as error:  # The plugin is anybody's code.
                engine.findings.error(f"{engine.source(plugin)} ({path}) failed to load: {error}")
            if path.endswith(".py") and not Path(path).is_file():
                engine.findings.error(engine.given[plugin].refusal("a Python file that exists"))
        parser, known = getattr(engine.args, name), manager.list_registered()
        if parser and parser.lower() != AUTO and parser not in known:
            engine.findings.error(
                f"{engine.source(name)} is {parser!r}, which vLLM does not have."
                f"{hint(parser, known)} The parsers are: {', '.join(known)}."
            )
