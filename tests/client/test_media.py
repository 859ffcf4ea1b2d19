"""Paths, bytes and PIL images in messages."""

import base64
import io
import json
import os

import pytest
from PIL import Image

from podllm import Generator, InvalidRequest
from podllm.client.media import media_part
from podllm.client.packing import encode, pack_rows


def saved(form, colour="red", **options):
    Image.new("RGB", (8, 4), colour).save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def sent(content):
    job = json.loads(encode({"messages": [{"role": "user", "content": content}]}))
    return job["messages"][0]["content"]


def opened(part):
    return Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))


def test_each_way_to_give_an_image_makes_the_same_part(tmp_path):
    (path := tmp_path / "named.txt").write_bytes(data := saved("PNG"))
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    part = {"type": "image_url", "image_url": {"url": url}}
    for given in (path, data, {"type": "image", "image": path}, {"image_url": data}):
        assert sent([given, str(path)]) == [part, {"type": "text", "text": str(path)}]
    assert sent(path) == [part]
    (detailed,) = sent([{"type": "image_url", "image_url": {"url": path, "detail": "low"}}])
    assert detailed["image_url"] == {"url": url, "detail": "low"}


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "CMYK", "P"])
def test_a_pil_image_keeps_its_pixels(mode):
    image = opened(media_part(Image.new("RGB", (8, 4), "blue").convert(mode)))
    assert (image.size, image.convert("RGB").getpixel((0, 0))) == ((8, 4), (0, 0, 255))


def test_a_photo_stays_a_jpeg_and_keeps_its_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6
    image = opened(media_part(Image.open(io.BytesIO(saved("JPEG", exif=exif)))))
    assert (image.format, image.getexif()[0x0112]) == ("JPEG", 6)


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        *[(saved(form), "image_url") for form in ("JPEG", "GIF", "WEBP", "BMP", "TIFF")],
        (b"RIFF\n\0\0\0WAVEfmt ", "audio_url"),
        (b"ID3\x04\0", "audio_url"),
        (b"\0\0\0 ftypM4A ", "audio_url"),
        (b"\0\0\0 ftypisom", "video_url"),
    ],
    ids=range(9),
)
def test_the_kind_is_told_by_the_bytes(data, kind):
    assert media_part(data)["type"] == kind


def test_an_image_is_never_sent_as_a_prompts_text():
    with pytest.raises(InvalidRequest, match="cannot be sent as JSON"):
        encode({"prompt": saved("PNG")})


def test_packs_of_media_stay_small_and_hold_only_paths(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved("PNG") + bytes(900_000))
    noise = Image.frombytes("RGB", (500, 500), os.urandom(750_000))
    rows = [{"messages": [{"role": "user", "content": [one]}]} for one in [path] * 6 + [noise] * 4]
    packs, refused = pack_rows(rows, 64)
    assert not refused
    assert packs[0].rows[0][1][0]["content"] == [path]
    assert len(packs[0].rows) == 3
    assert max(len(encode(pack.job_input())) for pack in packs) < 4_000_000


def test_bad_media_fails_its_own_conversation(fake_server, tmp_path):
    given = [saved("PNG"), tmp_path / "absent.png", b"plain words", saved("GIF")]
    chats = [[{"role": "user", "content": [one, "What?"]}] for one in given]
    with Generator.connect(fake_server.url) as llm:
        errors = [sample.error for (sample,) in llm.chat(chats, max_tokens=1, on_error="return")]
        assert "".join(llm.stream(chats[0], max_tokens=2)) == " 0 1"
    assert errors[0] is errors[3] is None
    assert "absent.png cannot be read" in errors[1].message
    assert "none of these formats" in errors[2].message
