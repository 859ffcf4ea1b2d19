"""Reads the manual's examples, so that tests run them as they are written."""

import re

from tests.support.process import ROOT

LOCAL_URL = "http://127.0.0.1:8000"


def code_blocks(page, language, url=LOCAL_URL):
    """The page's examples in this language, pointed at `url`."""
    text = (ROOT / page).read_text().replace(LOCAL_URL, url)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
