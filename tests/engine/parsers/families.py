"""Small models that chat in the formats of well-known families."""

import itertools
import json
import re
from pathlib import Path

from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.models import make_fast_model

TEMPLATES = Path(__file__).parent / "templates"

_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eot|>", "<|eom|>", "<turn|>", "<seed:eos>", "[e~[")
_ENDS += ("<｜end▁of▁sentence｜>",)  # noqa: RUF001
# As in the families' own tokenizers, these are tokens, and only the first kind is special.
_SPECIAL = re.compile(r"<\|[^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?tool_calls>")
_PLAIN = re.compile(r"</?(?:\w+:)?(?:think|tool_call|arg_key|arg_value)>|<\uff5c[^<>]+>")


def template(family):
    return (TEMPLATES / f"{family}.jinja").read_text()


def write_tokenizer(folder, source, phrases=(), **config):
    """One token for each byte, marker of the template, and phrase."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    end = next((marker for marker in _ENDS if marker in source), "</s>")
    tokenizer.add_tokens(sorted({*_PLAIN.findall(source), *phrases} - {end}))
    tokenizer.add_special_tokens(sorted({"<s>", end, *_SPECIAL.findall(source)}))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": source} | config
    config |= {"bos_token": "<s>", "eos_token": end}
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        (folder / name).unlink(missing_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    model = json.loads((folder / "config.json").read_text())
    model["eos_token_id"] = tokenizer.token_to_id(end)
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(model))
    return tokenizer


def make_reciting_model(folder, family, phrases):
    """Whatever it is asked, it says these phrases, of which the last ends its turn."""
    tokenizer = write_tokenizer(make_fast_model(folder, vocabulary=1024), template(family), phrases)
    ids = [tokenizer.token_to_id(phrase) for phrase in phrases]
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        weights[name] *= "norm" in name  # With layers that add nothing, one token decides the next.
    read, write = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    read[:, 0], write[ids[0], 0] = 1, 10
    for place, (token, following) in enumerate(itertools.pairwise(ids), 1):
        read[token, 0], read[token, place], write[following, place] = 0, 1, 10
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
