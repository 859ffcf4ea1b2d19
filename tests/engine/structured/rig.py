"""The real pool, back ends and vLLM's manager, with the test in the scheduler's place."""

import asyncio
import ctypes
import json
import random
import string
from base64 import b64decode
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from importlib.resources import files
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil

from podllm.engine.structured.budget import Budget

WORDS = r"(\w+ ?){1,50}"
FREEZING = "(.{0,50}){0,50}x"
# Quick to compile and to begin. After that, each word can be split in very many ways.
AMBIGUOUS = 'root ::= "#" part{0,10} "#"\npart ::= [a-z ]{0,10}'
MISTRAL_DATA = files("mistral_common") / "data"


def optional_keys(count):
    letters = random.Random(count)
    names = ("".join(letters.choices(string.ascii_lowercase, k=8)) for _ in range(count))
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}}


def write_tekken(folder, vocabulary):
    """Write mistral-common's older tokenizer as version 11, and return its tokens by id."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tekken = json.loads((MISTRAL_DATA / "tekken_240718.json").read_text())
    names = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    tekken["special_tokens"] = [
        {"rank": rank, "token_str": name, "is_control": True}
        for rank, name in enumerate([*names, "[ARGS]", "[CALL_ID]"])
    ]
    tekken["config"] |= {"version": "v11", "default_vocab_size": vocabulary}
    first = tekken["config"]["default_num_special_tokens"]
    del tekken["vocab"][vocabulary - first :]
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return {first + one["rank"]: b64decode(one["token_bytes"]) for one in tekken["vocab"]}


class ModelConfig(SimpleNamespace):
    def get_vocab_size(self):
        return self.vocabulary


def engine_config(tokenizer, sequences=256, drafts=4, **options):
    from vllm.config import StructuredOutputsConfig

    model = ModelConfig(
        vocabulary=len(tokenizer),
        hf_config=SimpleNamespace(model_type="llama"),
        is_diffusion=False,
        max_logprobs=20,
        skip_tokenizer_init=True,
    )
    return SimpleNamespace(
        model_config=model,
        speculative_config=SimpleNamespace(num_speculative_tokens=drafts) if drafts else None,
        num_speculative_tokens=drafts,
        num_spec_tokens_for_verification=drafts,
        parallel_config=SimpleNamespace(distributed_executor_backend="uni"),
        scheduler_config=SimpleNamespace(max_num_seqs=sequences),
        structured_outputs_config=StructuredOutputsConfig(**options),
    )


def use_up_the_heap():
    """What earlier tests have freed would count as inherited, and so come on top of a budget."""
    malloc, me = ctypes.CDLL(None).malloc, psutil.Process()
    size = me.memory_info().data
    while me.memory_info().data <= size:
        for _ in range(256):
            malloc(4096)


@contextmanager
def open_rig(tokenizer, **options):
    from podllm.engine.structured import fork_server

    class WithNoSpareHeap(fork_server.Backends):
        def warm_up(self):
            super().warm_up()
            use_up_the_heap()

    config, before = engine_config(tokenizer, **options), set(psutil.Process().children())
    with ExitStack() as lifetime:
        with mock.patch.object(fork_server, "Backends", WithNoSpareHeap):
            server = lifetime.enter_context(closing(fork_server.ForkServer(config, tokenizer)))
        (process,) = set(psutil.Process().children()) - before
        yield Rig(config, tokenizer, server, process, lifetime)


class Rig:
    def __init__(self, config, tokenizer, server, process, lifetime):
        self.config, self.tokenizer, self.server, self.process = config, tokenizer, server, process
        self._lifetime = lifetime
        self.usual_pool, self.usual_batch = self.pool(), Batch(self)

    def pool(self, **budget):
        from podllm.engine.structured.pool import ConstraintPool

        return self._lifetime.enter_context(closing(ConstraintPool(self.server, Budget(**budget))))

    @asynccontextmanager
    async def sequence(self, fields, stop_tokens=()):
        async with self.usual_pool.compiled(fields) as path:
            yield await self.usual_batch.add(path, stop_tokens=stop_tokens)

    async def allows(self, fields, text):
        async with self.sequence(fields) as sequence:
            return sequence.takes(text) and sequence.takes([self.tokenizer.eos_token_id])

    @contextmanager
    def new_processes(self):
        """Yield a function that lists the pool's processes which have started since."""
        before = set(self.process.children())
        yield lambda: list(set(self.process.children()) - before)


async def until(condition):
    while not (found := condition()):
        await asyncio.sleep(0.005)
    return found


class Batch:
    """An engine's manager, with mask processes of its own."""

    def __init__(self, rig, **budget):
        from podllm.engine.structured.patch_manager import BoundedManager

        self.manager, self._budget = BoundedManager(rig.config), Budget(**budget)
        self.manager.tokenizer = self.tokenizer = rig.tokenizer
        self._stride = 1 + rig.config.num_speculative_tokens

    async def add(self, path, job=1, stop_tokens=()):
        from vllm import SamplingParams
        from vllm.v1.request import Request

        from podllm.engine.structured import steps
        from podllm.engine.structured.patch_manager import with_compiled

        params = with_compiled(SamplingParams(), job, path)
        params.all_stop_token_ids.update([self.tokenizer.eos_token_id, *stop_tokens])
        request = Request("", [1], params, None)
        with mock.patch.object(steps, "Budget", return_value=self._budget):
            self.manager.grammar_init(request)
        await until(lambda: request.structured_output_request.is_grammar_ready)
        return Sequence(self, request)

    def masks(self, sequences, draft=()):
        """One step. For each sequence, its masks after 0, 1, 2... tokens of the draft."""
        requests = {str(number): one.request for number, one in enumerate(sequences)}
        drafts = {name: [*draft, *[-1] * (self._stride - 1 - len(draft))] for name in requests}
        rows = self.manager.grammar_bitmask(requests, list(requests), drafts).view(np.uint8)
        return rows.reshape(len(sequences), self._stride, -1)[:, : 1 + len(draft)]

    def step(self, sequences, token):
        self.masks(sequences)
        return [self.manager.accept_tokens(one.request, [token]) for one in sequences]


def tokens_in(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


class Sequence:
    def __init__(self, batch, request):
        self.batch, self.request = batch, request
        self.grammar = request.structured_output_request.grammar

    def encode(self, text):
        return self.batch.tokenizer.encode(text, add_special_tokens=False)

    def takes(self, tokens):
        tokens = self.encode(tokens) if isinstance(tokens, str) else tokens
        return all(self.batch.step([self], token)[0] for token in tokens)

    def allowed(self):
        return tokens_in(self.batch.masks([self])[0, 0])

    def ramble(self, seed, most):
        """Random allowed tokens, ending with the stop token if that was drawn."""
        chance, tokens = random.Random(seed), []
        while len(tokens) < most and not self.grammar.is_terminated():
            allowed = self.allowed()
            # Long tokens are mostly words. Short ones close strings and objects.
            short = [token for token in allowed if token < 300]
            tokens.append(chance.choice(short if short and chance.random() < 0.7 else allowed))
            assert self.grammar.accept_tokens("", tokens[-1:]), self.request.stop_reason
        return tokens
