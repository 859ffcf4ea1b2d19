"""Models that do something other than continue a text."""

import base64
import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import openai
import pytest
from PIL import Image
from pyarrow import parquet

from podllm import Generator, InvalidRequest
from tests.batch.harness import REAL_BATCH, Batch
from tests.support.images import blank_png, data_url
from tests.support.jobs import call, route, run, texts
from tests.support.models import fast_dtype
from tests.support.servers import serve

pytestmark = pytest.mark.engine


def test_embeddings_and_pooling(tmp_path):
    with serve(MODEL_NAME="sentence-transformers/all-MiniLM-L6-v2") as server:
        inputs = ["A cat sleeps.", "A kitten naps.", "Interest rates rose."]
        data = route(server, "/v1/embeddings", input=inputs)["data"]
        cat, kitten, rates = (np.array(entry["embedding"]) for entry in data)
        assert cat @ kitten > 0.5 > cat @ rates
        (pooled,) = route(server, "/pooling", input=inputs[0], task="embed")["data"]
        assert np.array(pooled["data"]) @ cat == pytest.approx(1, abs=0.02)
        assert len(route(server, "/v1/embeddings", input=["a"] * 300)["data"]) == 300
        (entry,) = route(server, "/v1/embeddings", input=inputs[0], encoding_format=None)["data"]
        assert np.array(entry["embedding"]) @ cat == pytest.approx(1, abs=0.02)
        with pytest.raises(InvalidRequest, match="maximum context length"):
            route(server, "/v1/embeddings", input="tide " * 600)
        with pytest.raises(InvalidRequest, match="MAX_SEQUENCES_PER_JOB"):
            route(server, "/v1/embeddings", input=["a"] * 4097)
        with pytest.raises(InvalidRequest, match="/v1/embeddings"):
            run(server, {"prompt": "Hi"})

        expected = pytest.approx(np.array([cat, kitten, rates]), abs=0.01)
        with Generator.connect(server.url) as llm:
            assert np.array(llm.embed(inputs, cache_salt="mine")) == expected
        flags = ("--embed", "--endpoint", server.url, "--cache-salt", "mine")
        batch = Batch(tmp_path, inputs, *flags, command=REAL_BATCH, output="out.parquet")
        batch.run()
        assert np.array(parquet.read_table(batch.output)["embedding"].to_pylist()) == expected


def test_rerank_score_and_classify():
    with serve(MODEL_NAME="cross-encoder/ms-marco-MiniLM-L6-v2") as server:
        query = "What is the capital of France?"
        documents = ["Bananas are yellow.", "Paris is the capital of France."]
        for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
            results = call(server, path, {"query": query, "documents": documents})["results"]
            assert [result["index"] for result in results] == [1, 0]
        objects = [{"text": text} for text in documents]
        (best,) = route(server, "/v1/rerank", query=query, documents=objects, top_k=1)["results"]
        assert (best["index"], best["document"]["text"]) == (1, documents[1])
        for path in ("/v1/score", "/score"):
            wrong, right = call(server, path, {"text_1": query, "text_2": documents})["data"]
            assert right["score"] > wrong["score"]
        with Generator.connect(server.url) as llm:
            low, high = llm.rerank(query, documents, cache_salt="mine")
        assert low < high == pytest.approx(results[0]["relevance_score"], rel=0.05)
        assert route(server, "/classify", input=query)["data"][0]["num_classes"] == 1


def test_transcription():
    # Synthetic speech, made with eSpeak NG: "The weather is nice today."
    speech = Path(__file__).parent / "data/weather.ogg"
    audio = base64.b64encode(speech.read_bytes()).decode()
    path, body = "/v1/audio/transcriptions", {"file": audio, "language": "en", "temperature": 0}
    with serve(MODEL_NAME="openai/whisper-tiny", DTYPE=fast_dtype()) as server:
        text = route(server, path, **body, cache_salt="mine")["text"]
        assert "today" in text.lower()
        with Generator.connect(server.url) as llm:
            assert llm.transcribe([speech, speech.read_bytes()], language="en") == [text] * 2
            assert len(llm.transcribe(speech, language="en", max_tokens=2)) < len(text)
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            upload = body | {"file": speech, "model": "openai/whisper-tiny"}
            assert client.audio.transcriptions.create(**upload).text == text
            assert client.audio.transcriptions.create(**upload, response_format="text") == text
            timed = upload | {"response_format": "verbose_json"}
            with pytest.raises(openai.BadRequestError, match="does not time words"):
                client.audio.transcriptions.create(**timed, timestamp_granularities=["word"])
        parts = route(server, path, stream=True, **body)
        assert (
            "".join(part["choices"][0]["delta"]["content"] for part in parts).strip()
            == text.strip()
        )
        assert "today" in route(server, "/v1/audio/translations", **body)["text"].lower()
        for bad in ("not base64!", base64.b64encode(b"not audio").decode()):
            with pytest.raises(InvalidRequest, match=r"(?i)file|audio"):
                route(server, path, **body | {"file": bad})


def png(colour):
    buffer = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(buffer, "PNG")
    return buffer.getvalue()


def inline(colour):
    return data_url(png(colour))


def asking_about(url, **beside):
    question = {"type": "text", "text": "What color is this image? Answer in one word."}
    content = [{"type": "image_url", "image_url": {"url": url}, **beside}, question]
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 4}


def media_cache_hits(server):
    with urlopen(f"{server.url}/metrics") as metrics:
        return float(re.search(rb"^vllm:mm_cache_hits_total\S* (\S+)", metrics.read(), re.M)[1])


@pytest.fixture
def media_host():
    class Media(BaseHTTPRequestHandler):
        def do_GET(self):
            host.reached.append(self.path)
            self.send_response(302 if self.path == "/hop" else 200)
            self.send_header("Location", f"http://localhost:{host.server_port}/inside")
            self.end_headers()
            self.wfile.write(png("blue"))

    with ThreadingHTTPServer(("127.0.0.1", 0), Media) as host:
        host.reached = []
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.shutdown()


def test_images_and_where_they_may_come_from(media_host, tmp_path):
    (tmp_path / "red.png").write_bytes(png("red"))
    port = media_host.server_port
    with serve(
        MODEL_NAME="HuggingFaceTB/SmolVLM-256M-Instruct",
        DTYPE=fast_dtype(),
        MAX_MODEL_LEN=512,
        MM_PROCESSOR_KWARGS='{"do_image_splitting": false}',
        LIMIT_MM_PER_PROMPT='{"image": 1}',
        SKIP_MM_PROFILING=True,
        MM_PROCESSOR_CACHE_GB=0.0075,  # Two of these images at most, and one in float32.
        VLLM_CPU_NUM_OF_RESERVED_CPU=0,  # Several threads in a forked engine, even on two cores.
        ALLOWED_MEDIA_DOMAINS="127.0.0.1",
    ) as server:
        # Too long only with its image's tokens, so that is processed and never sent.
        too_long = asking_about(inline("red"))
        too_long["messages"][0]["content"][1]["text"] = " a" * 470
        with pytest.raises(InvalidRequest, match="512"):
            run(server, too_long)
        colours = ["red", "red", "green", "yellow", "red", "green"]
        with ThreadPoolExecutor(3) as callers:
            answers = [*callers.map(lambda name: run(server, asking_about(inline(name))), colours)]
        assert [texts(answer)[0].lower().strip(" .") for answer in answers] == colours
        run(server, asking_about(inline("red")))
        hits = media_cache_hits(server)
        assert texts(run(server, asking_about(inline("red")))) == texts(answers[0])
        assert media_cache_hits(server) == hits + 1
        body = route(server, "/v1/chat/completions", **asking_about(f"http://127.0.0.1:{port}/a"))
        assert "blue" in body["choices"][0]["message"]["content"].lower()

        with Generator.connect(server.url) as llm:
            question = "What color is this image? Answer in one word."
            given = [tmp_path / "red.png", png("green"), Image.new("RGB", (64, 64), "yellow")]
            chats = [[{"role": "user", "content": [image, question]}] for image in given]
            samples = llm.chat(chats, temperature=0, max_tokens=4)
        assert [sample.text.lower().strip(" .") for (sample,) in samples] == colours[1:4]

        named = {"uuid": "photo-1"}
        assert texts(run(server, asking_about(inline("red"), **named))) == texts(answers[0])
        assert texts(run(server, asking_about(inline("green"), **named))) == texts(answers[2])
        body = route(server, "/v1/chat/completions", **asking_about(inline("yellow"), **named))
        assert "yellow" in body["choices"][0]["message"]["content"].lower()
        for as_openai in (False, True):
            job = asking_about("", image_url=None, **named) | {"use_openai_format": as_openai}
            with pytest.raises(InvalidRequest, match="A uuid alone"):
                run(server, job)

        for url, why in [
            (f"http://localhost:{port}/inside", "ALLOWED_MEDIA_DOMAINS"),
            (f"http://127.0.0.1:{port}/hop", "ALLOWED_MEDIA_DOMAINS"),
            ((tmp_path / "red.png").as_uri(), "ALLOWED_LOCAL_MEDIA_PATH"),
            ("data:image/png;base64,AAAA", "image"),
            (data_url(blank_png(13_000, 13_000)), "VLLM_MAX_IMAGE_PIXELS is 80,000,000"),
            (data_url(blank_png(14_000, 14_000)), "VLLM_MAX_IMAGE_PIXELS is 80,000,000"),
        ]:
            with pytest.raises(InvalidRequest, match=why):
                run(server, asking_about(url))
            with pytest.raises(InvalidRequest, match=why):
                route(server, "/v1/chat/completions", **asking_about(url))
    assert media_host.reached == ["/a", "/hop", "/hop"]
