"""Finds an endpoint by its name, id or URL, and reads what RunPod's record says of it."""

import asyncio
import logging
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from podllm.client.management import Api, Json, has_account
from podllm.client.target import Target, find_target
from podllm.config import Config
from podllm.errors import InvalidRequest, PodllmError
from podllm.fields.names import hint
from podllm.fields.values import read_adapters, read_list
from podllm.system.logs import hide_secrets

logger = logging.getLogger(__name__)

PATH = "/v2/serverless"
_RUNPOD_URL = re.compile(r"https://(?:api\.runpod\.ai/v2/([\w-]+)|([\w-]+)\.api\.runpod\.ai)(/.*)?")
_ID_OR_URL = re.compile(r"(?=.*\d)[a-z0-9]{14}|.*://.*")
_SECRET_REFERENCE = re.compile(r"\{\{\s*RUNPOD_SECRET_[\w.-]+\s*\}\}")


async def locate(given: str, environ: Mapping[str, str]) -> tuple[Target, Json | None]:
    """Resolve a name, id or URL to where its jobs go, and to its record. Wakes no worker.

    There is no record for a URL that is not RunPod's, or with a key that may only send jobs.
    """
    given = given.strip()
    if has_account(environ) and (_RUNPOD_URL.fullmatch(given) or "://" not in given):
        try:
            async with Api(environ) as api:
                endpoint = await get(api, given)
            return target_of(endpoint, environ), endpoint
        except InvalidRequest as refusal:
            if refusal.code != 403:
                raise
    return find_target(given, None, environ), None


def resolve(given: str, api_key: str | None, environ: Mapping[str, str]) -> Target:
    """Like `locate`, for a caller that only sends jobs: an id or a URL costs no call."""
    if not _ID_OR_URL.fullmatch(given := (given or "").strip()):
        account = {**environ, "RUNPOD_API_KEY": api_key} if api_key else environ
        try:
            with ThreadPoolExecutor(1) as pool:  # The caller's thread may run a loop already.
                return pool.submit(asyncio.run, locate(given, account)).result()[0]
        except PodllmError as error:
            if error.param in ("endpoint", "api_key"):
                raise
            logger.warning("%r is taken for an id, as the look-up failed. %s", given, error.message)
    return find_target(given, api_key, environ)


async def find(api: Api, given: str) -> Json | None:
    """The record of the endpoint with this name, id or URL, if the account has one."""
    return _choose(await api.list(PATH, "endpoints"), given)


async def get(api: Api, given: str) -> Json:
    """Like `find`, but refuse an unknown name."""
    endpoints = await api.list(PATH, "endpoints")
    if endpoint := _choose(endpoints, given):
        return endpoint
    advice = hint(given, [endpoint["name"] for endpoint in endpoints])
    raise InvalidRequest(f"No endpoint has the name or id {given!r}.{advice}", "endpoint", 404)


def _choose(endpoints: list[Json], given: str) -> Json | None:
    if url := _RUNPOD_URL.fullmatch(given):
        given = url[1] or url[2]
    matches = [one for one in endpoints if one["id"] == given]
    matches = matches or [one for one in endpoints if one["name"] == given]
    if len(matches) > 1:
        ids = ", ".join(one["id"] for one in matches)
        message = f"Several endpoints are named {given!r}. Give an id: {ids}."
        raise InvalidRequest(message, "endpoint")
    return matches[0] if matches else None


def is_reference(value: str) -> bool:
    """Whether a value names one of RunPod's secrets, which only a worker gets."""
    return bool(_SECRET_REFERENCE.fullmatch(value.strip()))


def hide_secrets_in(variables: Mapping[str, str] | None) -> None:
    """Redact an endpoint's secrets, which its logs and errors may quote. A reference is none."""
    plain = {name: value for name, value in (variables or {}).items() if not is_reference(value)}
    hide_secrets(plain)


def is_load_balancer(endpoint: Json) -> bool:
    return endpoint.get("type") == "LOAD_BALANCER"


def target_of(endpoint: Json, environ: Mapping[str, str]) -> Target:
    """Where the endpoint's jobs go."""
    urls = endpoint.get("requestUrls") or {}
    target = find_target(urls.get("base") or urls.get("run") or endpoint["id"], None, environ)
    return replace(target, is_load_balancer=is_load_balancer(endpoint))


def config_of(endpoint: Json) -> Config:
    """The endpoint's settings, less those that only a worker can read."""
    variables = (endpoint.get("env") or {}).items()
    readable = {name: value for name, value in variables if not is_reference(value)}
    return Config(readable | {"VLLM_CONFIG_FILE": ""})


def model_names(endpoint: Json) -> list[str]:
    """The model's served names. Only a worker knows a baked model's, or a `VLLM_CONFIG_FILE`'s."""
    config = config_of(endpoint)
    if names := config.read("served_model_name", read_list):
        return names
    model = config.text("model")
    return [model] if model and not endpoint["env"].get("VLLM_CONFIG_FILE") else []


def served_names(endpoint: Json) -> list[str]:
    """The model's names, and then its adapters'. Empty where only a worker can tell."""
    names = model_names(endpoint)
    adapters = config_of(endpoint).read("lora_modules", read_adapters) or ()
    return [*names, *(adapter["name"] for adapter in adapters)] if names else []
