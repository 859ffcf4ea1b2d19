"""podllm as a generator in FlexRAG. To try it against `podllm serve`:

python examples/flexrag_generator.py http://127.0.0.1:8000

FlexRAG 0.3.0 imports only with faiss-cpu and `transformers<5`. Install that last: it brings an
older huggingface-hub than podllm asks for, which a connected Generator does not use.
"""

import dataclasses
import sys
from typing import Any

from flexrag.assistant import BasicAssistant, BasicAssistantConfig
from flexrag.models import GENERATORS, GenerationConfig, GeneratorBase
from flexrag.prompt import ChatPrompt
from flexrag.utils import configure

from podllm import Generator, Sample

DEFAULTS = GenerationConfig()


@configure
class PodllmConfig:
    endpoint: str = "http://127.0.0.1:8000"
    """An endpoint's id or URL. Its key is `RUNPOD_API_KEY`, or off RunPod `PODLLM_API_KEY`."""


@GENERATORS("podllm", config_class=PodllmConfig)
class PodllmGenerator(GeneratorBase):
    def __init__(self, cfg: PodllmConfig) -> None:
        self.llm = Generator.connect(cfg.endpoint)

    def _generate(self, prefixes: list[str], generation_config: Any = DEFAULTS) -> list[list[str]]:
        return _texts(self.llm.generate(prefixes, _sampling(generation_config)))

    def _chat(
        self, prompts: list[ChatPrompt], generation_config: Any = DEFAULTS
    ) -> list[list[str]]:
        conversations = [prompt.to_list() for prompt in prompts]
        return _texts(self.llm.chat(conversations, _sampling(generation_config)))


def _sampling(config: Any) -> dict[str, Any]:
    """An assistant passes its whole configuration, of which `GenerationConfig` is a part."""
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(DEFAULTS)}


def _texts(samples: list[list[Sample]]) -> list[list[str]]:
    return [[sample.content for sample in row] for row in samples]


# FlexRAG's own configurations list only the generators that it had when it was imported.
GeneratorChoice: Any = GENERATORS.make_config(default="podllm")


@configure
class AssistantConfig(GeneratorChoice, BasicAssistantConfig):
    pass


if __name__ == "__main__":
    fields: Any = {"podllm_config": {"endpoint": sys.argv[1]}, "max_new_tokens": 16}
    answer, *_ = BasicAssistant(AssistantConfig(**fields)).answer("What is the capital of France?")
    print(answer)
