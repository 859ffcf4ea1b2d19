"""Forgives a doubled or trailing slash, before a request is routed.

aiohttp's own way is a redirect, which many clients do not follow with a POST.
"""

from typing import Any

from aiohttp import web
from aiohttp.http import RawRequestMessage

from podllm.jobs.routes import tidy


def forgive_slashes(server: web.Server) -> None:
    make_request = server.request_factory

    def with_tidy_path(message: RawRequestMessage, *others: Any) -> web.BaseRequest:
        path = message.url.raw_path
        if "//" in path or path.endswith("/"):
            url = message.url.with_path(tidy(path), encoded=True, keep_query=True)
            message = message._replace(url=url)
        return make_request(message, *others)

    server.request_factory = with_tidy_path
