"""The repositories and folders that the settings name."""

import re
from dataclasses import dataclass
from enum import Enum
from urllib.parse import unquote

from podllm.config import Config
from podllm.fields.values import read_adapters, read_boolean, read_list, read_object

_HUB_ADDRESS = re.compile(r"(?:https?://)?(?:huggingface\.co|hf\.co)/(.+?)(?:/tree/(.+?))?/?")


class Role(Enum):
    """What a repository is used for."""

    MODEL = "model"
    TOKENIZER = "tokenizer"
    CONFIG = "configuration"
    ADAPTER = "adapter"
    DRAFT = "draft model"
    DATA_SET = "data set"


@dataclass(frozen=True)
class ModelRef:
    """A repository or folder that a setting names."""

    role: Role
    name: str
    """As typed."""
    source: str
    revision: str | None = None
    revision_source: str = "revision"
    load_format: str = "auto"
    ignore_patterns: tuple[str, ...] = ()
    needs_tokenizer: bool = False

    @property
    def repository(self) -> str:
        """Its id on the hub, also where the page's address was pasted."""
        address = _HUB_ADDRESS.fullmatch(self.name)
        return address[1] if address else self.name.rstrip("/")

    @property
    def hub_revision(self) -> str:
        address = _HUB_ADDRESS.fullmatch(self.name)
        return self.revision or (unquote(address[2]) if address and address[2] else "main")

    def __str__(self) -> str:
        return f"The {self.role.value} '{self.name}' ({self.source})"


def list_model_refs(config: Config) -> list[ModelRef]:
    refs = _model_and_tokenizer(config)
    if given := config.get("hf_config_path"):
        refs.append(ModelRef(Role.CONFIG, given.text, given.source))
    adapters = config.read("lora_modules", read_adapters) or ()
    for path in dict.fromkeys(adapter["path"] for adapter in adapters):
        refs.append(ModelRef(Role.ADAPTER, path, config.source("lora_modules")))
    return refs + _draft(config)


def _model_and_tokenizer(config: Config) -> list[ModelRef]:
    model = config.get("model")
    if model is None or model.bare:
        config.findings.error(
            "MODEL_NAME is not set. Set it to a Hugging Face model id, such as Qwen/Qwen3-8B, "
            "or to a folder."
        )
        return []
    revision, tokenizer_revision = config.text("revision"), config.text("tokenizer_revision")
    tokenizer = config.get("tokenizer") or model
    shared = tokenizer.text == model.text and tokenizer_revision in (None, revision)
    refs = [
        ModelRef(
            Role.MODEL,
            model.text,
            model.source,
            revision,
            config.source("revision"),
            load_format=(config.text("load_format") or "auto").lower(),
            ignore_patterns=tuple(config.read("ignore_patterns", read_list) or ()),
            needs_tokenizer=shared and not config.read("skip_tokenizer_init", read_boolean),
        )
    ]
    if not shared:
        pinned = tokenizer_revision, config.source("tokenizer_revision")
        refs.append(
            ModelRef(
                Role.TOKENIZER, tokenizer.text, tokenizer.source, *pinned, needs_tokenizer=True
            )
        )
    return refs


def _draft(config: Config) -> list[ModelRef]:
    draft = config.read("speculative_config", read_object) or {}
    name = config.text("spec_model") or draft.get("model")
    method = config.text("spec_method") or draft.get("method")
    if not name or name in ("ngram", "[ngram]") or method in ("ngram", "suffix", "custom_class"):
        return []
    source = config.source("spec_model" if config.get("spec_model") else "speculative_config")
    return [ModelRef(Role.DRAFT, str(name), source, draft.get("revision"))]
