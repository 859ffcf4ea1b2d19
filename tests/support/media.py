"""Small pictures and recordings."""

import io
import random
import wave

from PIL import Image


def picture(colour="red", side=32):
    Image.new("RGB", (side, side), colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def noise(seed, side):
    """A picture that takes three bytes a pixel."""
    pixels = random.Random(seed).randbytes(3 * side * side)
    Image.frombytes("RGB", (side, side), pixels).save(data := io.BytesIO(), "BMP")
    return data.getvalue()


def silence(frames=1600):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(bytes(2 * frames))
    return data.getvalue()
