"""Every shape of job, with more images than the context holds."""

import base64
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from podllm import InvalidRequest
from tests.support.images import blank_png, data_url, photo, showing
from tests.support.jobs import route, run
from tests.support.models import make_fast_vision_model
from tests.support.servers import serve

pytestmark = [pytest.mark.engine, pytest.mark.long]

TINY = data_url(blank_png(64, 64))
TOO_LONG = "^The prompt is too long. This model's maximum context length is 8192 .* its images"


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = make_fast_vision_model(tmp_path_factory.mktemp("vision"))
    (folder / "photo.jpg").write_bytes(photo())
    return {"MODEL_NAME": folder, "ALLOWED_LOCAL_MEDIA_PATH": folder, "SKIP_MM_PROFILING": True}


def as_responses(urls):
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]
    return {"input": [{"role": "user", "content": parts}], "max_output_tokens": 1}


def as_messages(urls):
    parts = [{"type": "image", "source": {"type": "url", "url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}


def test_on_the_routes_that_generate(settings):
    folder = settings["MODEL_NAME"]
    files = partial(SimpleHTTPRequestHandler, directory=folder)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), files) as host,
        serve(**settings, ALLOWED_MEDIA_DOMAINS="127.0.0.1") as server,
    ):
        threading.Thread(target=host.serve_forever, daemon=True).start()
        fetched = f"http://127.0.0.1:{host.server_port}/photo.jpg"
        photos = [data_url(photo(), "image/jpeg"), fetched, (folder / "photo.jpg").as_uri()]
        chat = partial(route, server, "/v1/chat/completions", max_tokens=1)
        for send in (
            lambda urls: run(server, {"messages": showing(*urls), "max_tokens": 1}),
            lambda urls: chat(messages=showing(*urls)),
            lambda urls: chat(messages=showing(*urls), stream=True),
            lambda urls: route(server, "/tokenize", messages=showing(*urls)),
            lambda urls: route(server, "/v1/responses", **as_responses(urls)),
            lambda urls: route(server, "/v1/messages", **as_messages(urls)),
        ):
            assert send([TINY, TINY])
            for urls in ([TINY] * 12, [TINY] * 30, *([url] * 20 for url in photos)):
                with pytest.raises(InvalidRequest, match=TOO_LONG):
                    send(urls)
        host.shutdown()

        body = as_messages([TINY] * 12)
        data = base64.b64encode(photo() + bytes(500_000)).decode()  # More than a text may have.
        for part in body["messages"][0]["content"]:
            part["source"] = {"type": "base64", "media_type": "image/jpeg", "data": data}
        with pytest.raises(InvalidRequest, match=TOO_LONG):
            route(server, "/v1/messages", **body)


def test_on_the_routes_that_pool(settings):
    with serve(**settings, RUNNER="pooling", CONVERT="embed") as server:

        def embed(count):
            return route(server, "/v1/embeddings", messages=showing(*[TINY] * count))["data"]

        def rerank(count):
            document = {"content": showing(*[TINY] * count)[0]["content"]}
            return route(server, "/v1/rerank", query="A cat", documents=[document])["results"]

        for send in (embed, rerank):
            assert len(send(2)) == 1
            with pytest.raises(InvalidRequest, match=TOO_LONG):
                send(30)
