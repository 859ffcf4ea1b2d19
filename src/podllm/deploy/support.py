"""What an image's vLLM would refuse of a model and its settings, and which GPUs it runs them on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from podllm.config import Config, Settings
from podllm.config.aliases import REMOVED, TRANSLATED, opposite, why_reserved
from podllm.config.known import CAPABILITIES, SPARSE_LATENT, W4A8_FP8, Table, check_option, table_of
from podllm.config.raw import Origin
from podllm.deploy.pools import Catalog
from podllm.deploy.stock_image import is_stock
from podllm.errors import InvalidRequest
from podllm.fields.names import hint
from podllm.fields.values import read_boolean
from podllm.models.layers import ModelConfig
from podllm.models.quantization import stored_method, stored_quantization
from podllm.models.shape import flatten
from podllm.system.logs import redact
from podllm.vllm_releases import RELEASES, SHIPPED

_PLUGINS = {"tool_call_parser": "tool_parser_plugin", "reasoning_parser": "reasoning_parser_plugin"}


def usable_images(images: Sequence[str], model: ModelConfig, options: Config) -> list[str]:
    """Those of `images` that would start, in order. Of one that is not known, it only warns."""
    refusals = {image: [*_refusals(_table(image), model, options)] for image in images}
    usable = [image for image in images if not (refusals[image] and is_stock(image))]
    if not usable:
        image = min(images, key=lambda one: len(refusals[one]))
        raise InvalidRequest(redact("\n".join([f"{image} would not start.", *refusals[image]])))
    native = [image for image in usable if not _lacking_architecture(_table(image), model)]
    first = (native or usable)[0]
    for refusal in refusals[first]:
        options.findings.warn(f"{first} is not known here, and on {SHIPPED.image}: {refusal}")
    if not (native or refusals[first]):
        options.findings.warn("vLLM has no code of its own for this model, so it may not start.")
    if first != images[0]:
        why = refusals[images[0]] or ["It has no code of its own for this model."]
        options.findings.warn(f"{first} is taken in place of {images[0]}. {why[0]}")
    return native or usable


def mark_unsupported(catalog: Catalog, model: ModelConfig) -> Catalog:
    """Mark the pools for which vLLM has no kernels for the model's attention or weights."""
    table, text = _table(catalog.image), flatten(model)
    kind = SPARSE_LATENT if text.get("index_topk") and text.get("kv_lora_rank") else ""
    attention = table.attention.get(str(model.get("model_type"))) or table.attention.get(kind)
    weights = table.quantization.get(_quantization(model))
    suitable = set(attention or CAPABILITIES).intersection(weights or CAPABILITIES)
    if suitable == set(CAPABILITIES):
        return catalog
    pools = [replace(pool, is_supported=pool.capability in suitable) for pool in catalog.pools]
    return replace(catalog, pools=pools)


def _table(image: str) -> Table:
    """An image that is not known is taken to be built on the shipped one."""
    return table_of(next((one for one in RELEASES.values() if one.image == image), SHIPPED).version)


def _refused_settings(table: Table, options: Config) -> Iterator[str]:
    for name in dict.fromkeys(entry.name for entry in options.entries):
        given = options.get(name)
        if not given or given.bare or name in Settings.model_fields:
            continue
        rule = table.options.get(name, table.options.get(opposite(name)))
        if rule is None:
            is_handled = name in TRANSLATED or name in REMOVED or why_reserved(name)
            if given.origin is Origin.VLLM and not (is_handled or name.startswith("-")):
                yield f"{given.source} is not an option.{hint(name, table.options)}"
            continue
        choices = rule.get("choices") or rule.get("names", ())
        if given.is_another_programs(choices) or options.get(_PLUGINS.get(name, "")):
            continue
        try:
            check_option(name, rule, given.text)
        except ValueError as wanted:
            yield given.refusal(wanted) + hint(given.text, choices)


def _refusals(table: Table, model: ModelConfig, options: Config) -> Iterator[str]:
    yield from _refused_settings(table, options)
    has_own_code = "auto_map" in model and options.read("trust_remote_code", read_boolean)
    can_borrow = has_own_code or model.get("model_type") in table.transformers
    if (lacking := _lacking_architecture(table, model)) and not can_borrow:
        cure = " Its own code may run, with TRUST_REMOTE_CODE=true." * ("auto_map" in model)
        yield f"The model's architecture, {lacking}, is not supported.{cure}"
    if (method := _quantization(model)) and method not in table.quantization:
        yield f"The model's format, {method}, is not supported. Take an AWQ, GPTQ or FP8 copy."


def _lacking_architecture(table: Table, model: ModelConfig) -> str | None:
    """The model's architecture, unless vLLM has it for some task."""
    names = model.get("architectures")
    is_renamed = "speculators_config" in model or model.get("model_type") in table.model_types
    if is_renamed or not (names and isinstance(names, list)):
        return None
    stems = {str(name).removesuffix(suffix) for name in names for suffix in table.suffixes}
    spellings = {stem + suffix for stem in stems for suffix in ("", *table.suffixes)}
    return None if spellings.intersection(table.architectures) else str(names[0])


def _quantization(model: ModelConfig) -> str:
    with suppress(AttributeError, KeyError, TypeError):
        for scheme in stored_quantization(model)["config_groups"].values():
            weights, inputs = scheme["weights"], scheme.get("input_activations") or {}
            if (weights["type"], weights["num_bits"], inputs.get("type")) == ("int", 4, "float"):
                return W4A8_FP8
    return stored_method(model)
