"""Has vLLM read the model's configuration, and fits the options to it."""

import argparse
import bisect
import copy
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.engine.arg_utils import AsyncEngineArgs

from podllm.engine.options import EngineOptions
from podllm.engine.patches.startup import inspecting_models_quickly
from podllm.engine.start.failures import start_failure
from podllm.engine.start.options.convert import reason
from podllm.engine.start.options.defaults import usage_context
from podllm.engine.start.options.rope import with_rope
from podllm.errors import HostError, StartupError
from podllm.models.files import is_mistral_format
from podllm.models.locate import ResolvedModel
from podllm.system.processes import in_fork

_UNSUPPORTED = re.compile(r"are not supported for now|does not recognize this architecture")
_MISTRAL_FILES = {
    "config_format": ("params.json",),
    "tokenizer_mode": ("tekken.json", "tokenizer.model.v*"),
}


def fit_to_model(engine: EngineOptions, model: ResolvedModel, rope: dict[str, Any]) -> Any:
    """Return vLLM's `ModelConfig`. Raises `StartupError` where vLLM cannot make one."""
    config = _model_config(engine, model)
    if rope:
        try:
            engine.override("hf_overrides", with_rope(engine.args.hf_overrides, rope, config))
        except ValueError as error:
            raise StartupError(f"ROPE_SCALING and ROPE_THETA cannot apply: {error}.") from None
        config = _model_config(engine, model)
    _clamp_context(engine, config)
    if config.quantization and engine.args.dtype == "auto":
        _fit_dtype(engine, config)
    return config


def dry_run(engine: EngineOptions, model: ResolvedModel) -> None:
    """Build vLLM's whole configuration and the tokenizer, as the engine's start will.

    That changes the process and the arguments, so it happens in a child.
    """

    def build() -> None:
        from vllm.tokenizers import cached_tokenizer_from_config

        logging.disable(logging.WARNING)  # The real start will say it all again.
        with _explained(engine, model), inspecting_models_quickly():
            engine_args = _engine_args(engine, model)
            config = engine_args.create_engine_config(usage_context(engine.settings))
            cached_tokenizer_from_config(config.model_config)

    in_fork(build)


def _engine_args(engine: EngineOptions, model: ResolvedModel, **changes: Any) -> Any:
    # vLLM tells Mistral's own format by the weights, which are not here yet.
    if model.pending and is_mistral_format(model.weights):
        for name, patterns in _MISTRAL_FILES.items():
            present = any(path for pattern in patterns for path in Path(model.path).glob(pattern))
            if present and getattr(engine.args, name) == "auto":
                changes[name] = "mistral"
    values = {**copy.deepcopy(vars(engine.args)), **changes}
    return AsyncEngineArgs.from_cli_args(argparse.Namespace(**values))


def _model_config(engine: EngineOptions, model: ResolvedModel) -> Any:
    with _explained(engine, model), inspecting_models_quickly():
        return _engine_args(engine, model, max_model_len=None).create_model_config()


@contextmanager
def _explained(engine: EngineOptions, model: ResolvedModel) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # vLLM and transformers refuse a model with errors of all kinds.
        if isinstance(fault := start_failure(f"{type(error).__name__}: {error}"), HostError):
            raise fault from None
        raise StartupError(_explain(reason(error), engine, model)) from None


def _explain(message: str, engine: EngineOptions, model: ResolvedModel) -> str:
    config = model.config
    unsupported = _UNSUPPORTED.search(message)
    brings_code = re.search(r"trust.remote.code", message) or (unsupported and "auto_map" in config)
    if brings_code and not engine.args.trust_remote_code:
        return (
            f"{model.ref} runs code from its own repository. "
            "If you trust that code, set TRUST_REMOTE_CODE=true."
        )
    if unsupported:
        architecture = ", ".join(config.get("architectures") or [str(config.get("model_type"))])
        return (
            f"{model.ref} has the architecture {architecture}, which vLLM {vllm.__version__} "
            "does not support. Choose another model, or an image with a newer vLLM."
        )
    return f"{model.ref} cannot start with these settings: {engine.with_variable_names(message)}"


def _clamp_context(engine: EngineOptions, config: Any) -> None:
    def too_long(length: int) -> bool:
        try:
            config.get_and_verify_max_len(length)
        except ValueError:
            return True
        return False

    asked = engine.args.max_model_len
    if asked > config.max_model_len and too_long(asked):
        # Some models allow more than their default length, and only vLLM knows how much.
        limit = bisect.bisect(range(asked), False, lo=config.max_model_len, key=too_long) - 1
        engine.override("max_model_len", limit)
        engine.findings.warn(
            f"{engine.source('max_model_len')} is {asked}, past this model's limit, and was "
            f"lowered to {limit}. To go further, set ROPE_SCALING or VLLM_ALLOW_LONG_MAX_MODEL_LEN."
        )


def _fit_dtype(engine: EngineOptions, config: Any) -> None:
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader.weight_utils import get_quant_config

    with suppress(Exception):  # The engine's own configuration reports a broken quantization.
        supported = get_quant_config(copy.deepcopy(config), LoadConfig()).get_supported_act_dtypes()
        if config.dtype not in supported and torch.float16 in supported:
            engine.override("dtype", "float16")
