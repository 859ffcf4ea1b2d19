"""The generated tables of docs/jobs.md. `python -m tests.jobs.reference` rewrites them."""

import json
import re

from podllm.jobs.formats.native.input import NativeInput
from podllm.jobs.sampling import OTHER_NAMES, Sampling
from tests.support.process import ROOT

PAGE = ROOT / "docs/jobs.md"


def table(model):
    rows = ["| field | takes | default | meaning |", "|---|---|---|---|"]
    inherited = model.__base__.model_fields
    for name, field in sorted(model.model_fields.items(), key=lambda item: item[0] in inherited):
        others = ", ".join(f"`{other}`" for other, own in OTHER_NAMES.items() if own == name)
        default = "" if field.default in (None, [], {}) else json.dumps(field.default)
        meaning = field.description + (f" Also {others}." if others else "")
        rows.append(f"| `{name}` | {field.metadata[0].wanted} | {default} | {meaning} |")
    return "\n".join(rows)


def regenerated(text):
    for model in (NativeInput, Sampling):
        mark = f"<!-- Generated from {model.__name__} by `python -m tests.jobs.reference`. -->\n"
        before, after = text.split(mark)
        text = before + mark + table(model) + "\n" + re.sub(r"\A(\|.*\n)*", "", after)
    return text


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text()))
