"""An endpoint as a YAML file: reads one, and writes the one for a running endpoint."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml
from pydantic import ValidationError

from podllm.client.lookup import is_load_balancer
from podllm.client.management import Json
from podllm.deploy import stock_image
from podllm.deploy.choices import Choices
from podllm.deploy.request import FLASHBOOT_WORDS
from podllm.deploy.variables import NAME, is_setting, is_shown, known_settings, visible_variables
from podllm.errors import InvalidRequest
from podllm.fields.names import hint
from podllm.fields.yaml_files import mistake, open_yaml, text_of

SUFFIXES = (".yaml", ".yml")
_KEYS = (Choices.model_fields.keys() - {"unset", "from_file"}) | {"settings"}
_PLACEHOLDER = re.compile(r"\$(\$?)\{(\w+)\}")
"""`${NAME}`, or `$${NAME}` for that very text."""


def read(path: Path, environ: Mapping[str, str]) -> Choices:
    """Read a file. Only its placeholders come from `environ`."""
    with open_yaml(path) as root:
        if root is None:
            raise InvalidRequest(f"{path} is empty. It needs a name, a model and an image.")
        return _read_choices(root, environ)


def _read_choices(root: yaml.Node, environ: Mapping[str, str]) -> Choices:
    nodes: dict[str, yaml.Node] = {}
    env: dict[str, str] = {}
    for key, at, node in _entries(root):
        if key not in _KEYS:
            advice = " It belongs under settings." if is_setting(key.upper()) else hint(key, _KEYS)
            raise mistake(at, f"{key} is not a key of an endpoint.{advice}")
        if key not in ("settings", "env"):
            nodes[key] = node
            continue
        for name, at_name, value in _entries(node):
            if key == "settings" and not is_setting(name):
                advice = f"{hint(name, known_settings())} Other variables belong under env."
                raise mistake(at_name, f"{name} is not a setting.{advice}")
            if name in env or not re.fullmatch(NAME, name, re.ASCII):
                raise mistake(at_name, f"{name} is given twice, or is no variable's name.")
            env[name] = _text(value, environ)
    values = {key: _flag_text(node, environ) for key, node in nodes.items()}
    if "name" not in values:
        raise mistake(root, "the endpoint needs a name, such as `name: chat`.")
    try:
        return Choices.model_validate({**values, "env": env, "from_file": True})
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key, wanted = str(error["loc"][0]), error["msg"].removeprefix("Input ").split(",")[0]
        raise mistake(nodes[key], f"{key} {wanted}, got {values[key]!r}.") from None


def _entries(node: yaml.Node) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Yield each key's text, its node and its value's node."""
    if not isinstance(node, yaml.MappingNode) and node.value != "":
        raise mistake(node, "lines of the form `key: value` are wanted here.")
    seen = set()
    for key, value in node.value:
        if (name := str(key.value)) in seen:
            raise mistake(key, f"{name} is given twice.")
        seen.add(name)
        yield name, key, value


def _flag_text(node: yaml.Node, environ: Mapping[str, str]) -> str:
    """A value as its flag would have it, so a list goes between commas."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not (text := ",".join(_text(item, environ).strip() for item in items)):
        raise mistake(node, "the value is missing. For the default, leave the key out.")
    return text


def _text(node: yaml.Node, environ: Mapping[str, str]) -> str:
    """A value, with its placeholders filled in."""

    def fill(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        if not environ.get(match[2]):
            raise mistake(node, f"{match[2]} is set neither in the environment nor in .env.")
        return environ[match[2]]

    return _PLACEHOLDER.sub(fill, text_of(node))


def values_of(endpoint: Json) -> Json:
    """What the endpoint's file holds, with a placeholder for each value that may be a secret."""
    gpu, workers, scaling = endpoint.get("gpu") or {}, endpoint["workers"], endpoint["scaling"]
    package = stock_image.package_in(endpoint.get("args"))
    env = {
        name: re.sub(r"\$\{\w+\}", r"$\g<0>", value) if is_shown(name, value) else f"${{{name}}}"
        for name, value in visible_variables(endpoint).items()
    }
    values = {
        "name": endpoint["name"],
        "model": env.pop("MODEL_NAME", None) or None,
        "image": endpoint.get("image"),
        "package": "${PACKAGE_URL}" if stock_image.URL_SECRETS.search(package or "") else package,
        "registry": endpoint.get("registry") or None,
        "gpu": ",".join(gpu["pools"]) if gpu else None,
        "gpus": gpu.get("count"),
        "disk": endpoint.get("disk"),
        "volume": ",".join(endpoint["networkVolumes"]) or None,
        "load_balancer": is_load_balancer(endpoint),
        "min_workers": workers["min"],
        "max_workers": workers["max"],
        "idle_timeout": workers.get("idleTimeout"),
        "job_timeout": endpoint["timeout"] // 1000 or None,
        "queue_delay": scaling.get("queueDelay"),
        "requests_per_worker": scaling.get("requestCount"),
        "flashboot": FLASHBOOT_WORDS.get(endpoint["flashboot"], endpoint["flashboot"]),
        "settings": {name: value for name, value in env.items() if is_setting(name)} or None,
        "env": {name: value for name, value in env.items() if not is_setting(name)} or None,
    }
    return {key: value for key, value in values.items() if value is not None}


def write(endpoint: Json, encoding: str | None) -> str:
    """The file's text. Unless it will be saved as UTF-8, all but ASCII is escaped."""
    is_utf8 = encoding in (None, "utf-8")
    return yaml.safe_dump(values_of(endpoint), sort_keys=False, allow_unicode=is_utf8, width=100)
