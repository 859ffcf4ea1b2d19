"""Inputs for the scripted worker."""

HANG = {"do": "hang"}


def do(name, value=None):
    return {"do": name, "value": value}


def numbered(*texts):
    """Chunks whose repeats a reader can drop."""
    return [{"seq": seq, "text": text} for seq, text in enumerate(texts)]


def streamed(*steps):
    return {"delivery": "STREAM", "steps": list(steps)}


def whole(*steps):
    return {"delivery": "WHOLE", "steps": list(steps)}


def result_only(*steps):
    return {"delivery": "RESULT_ONLY", "steps": list(steps)}
