import json
import re

import pytest

from podllm import InvalidRequest
from tests.jobs.reference import PAGE, regenerated
from tests.support.jobs import run


def examples(page):
    """Each job in the page, with the JSON block after it if that is not a job too."""
    blocks = [
        json.loads(block) for block in re.findall(r"```json\n(.*?)```", page.read_text(), re.S)
    ]
    return [
        (job["input"], None if "input" in after else after)
        for job, after in zip(blocks, [*blocks[1:], {"input": None}], strict=True)
        if "input" in job
    ]


def test_the_tables_are_the_models():
    assert PAGE.read_text() == regenerated(PAGE.read_text())


@pytest.mark.engine
@pytest.mark.parametrize(("job", "shown"), examples(PAGE))
def test_an_example_gives_what_the_page_shows(smol_server, job, shown):
    try:
        outcome = run(smol_server, job)
    except InvalidRequest as error:
        outcome = error.body()
    else:
        for chunk in (chunk for chunk in outcome if isinstance(chunk, dict)):
            chunk.pop("metrics", None)
    assert outcome == shown if shown else isinstance(outcome, list)
