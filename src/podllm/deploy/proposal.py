"""From the settings and the user's choices to what RunPod will be asked for."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import dataclass

from podllm.client import lookup
from podllm.client.management import Json
from podllm.config import Config, Findings
from podllm.config.aliases import variables
from podllm.config.settings import RUNPOD_VOLUME
from podllm.deploy.choices import Choices
from podllm.deploy.describe import aligned, describe_price, facts, list_changes, shown_variables
from podllm.deploy.hardware import choose_gpu, find_hosts
from podllm.deploy.needs import Model, Needs, read_model, read_needs
from podllm.deploy.plan import Plan
from podllm.deploy.pools import Catalog, read_catalog
from podllm.deploy.request import build_request, disk_gb, start_seconds
from podllm.deploy.stock_image import IMAGES, URL_SECRETS, is_stock
from podllm.deploy.support import usable_images
from podllm.deploy.variables import (
    INIT_TIMEOUT,
    is_setting,
    settings_in,
    wanted_variables,
    warn_of_local_paths,
    warn_of_unsent,
)
from podllm.errors import InvalidRequest, StartupError
from podllm.models.refs import list_model_refs
from podllm.models.shape import CannotSize
from podllm.system.logs import hide_secrets

_SCALING = {"workers", "scaling", "timeout", "flashboot"}
"""These apply at once. A change of anything else is a release, which replaces the workers."""
_CLEARED: Json = {"args": "", "env": {}, "ports": [], "registry": None, "minCudaVersion": ""}


@dataclass(frozen=True)
class Proposal:
    """The endpoint that is wanted, beside the one that exists."""

    body: Json
    existing: Json
    """Empty for a new endpoint."""
    catalog: Catalog

    @property
    def changes(self) -> Json:
        """The body of the update. What it leaves out, such as excluded cards, RunPod keeps."""
        changes = {
            key: value
            for key, value in self.body.items()
            if (value or None) != (self.existing.get(key) or None) and key not in ("type", "gpu")
        }
        before = self.existing.get("gpu") or {}
        if gpu := {key: new for key, new in self.body["gpu"].items() if new != before.get(key)}:
            changes["gpu"] = gpu
        return changes

    @property
    def is_release(self) -> bool:
        return bool(self.existing and self.changes.keys() - _SCALING)

    @property
    def is_paused(self) -> bool:
        return not self.body["workers"]["max"]

    @property
    def trial(self) -> Json:
        """The changes, made so that a worker which cannot start takes no job from the old ones."""
        answers = lookup.config_of(self.body).settings.on_startup_error == "answer"
        if lookup.is_load_balancer(self.body) or not answers:
            return self.changes
        return self.changes | {"env": self.body["env"] | {"ON_STARTUP_ERROR": "exit"}}

    def undoing(self, changes: Json) -> Json:
        """The body of the update that takes these changes back."""
        body = _earlier(self.existing, changes)
        if gpu := changes.get("gpu"):
            # Sending the pools clears the excluded cards, unless those are sent too.
            excluded = {"excludedTypes": None} if "pools" in gpu else {}
            body["gpu"] = _earlier(self.existing.get("gpu") or {}, gpu | excluded)
        return body

    def describe(self) -> str:
        """What will be made or changed, what that means for callers, and the price."""
        if not self.existing:
            lines = [f"Create {self.body['name']}:", *aligned(facts(self.body))]
        else:
            title = f"{self.existing['name']} ({self.existing['id']})"
            changes = list_changes(self.existing, self.changes)
            lines = [f"Update {title}:", *changes] if self.changes else [f"{title} is up to date."]
        old, new = lookup.served_names(self.existing), lookup.served_names(self.body)
        if new and (lost := [name for name in old if name not in new]):
            lines.append(f"Callers that name {' or '.join(lost)} will get 404.")
            if kept := [name for name in lookup.model_names(self.existing) if name in lost]:
                names = ",".join([*lookup.model_names(self.body), *kept])
                source = lookup.config_of(self.body).get("served_model_name")
                variable = source.source if source else "SERVED_MODEL_NAME"
                lines[-1] += f" To keep them working, set {variable}={names}"
        if self.is_paused:
            verb = "stays" if self.existing and not self.existing["workers"]["max"] else "will be"
            lines.append(
                f"It {verb} paused at 0 workers, so it answers nothing and no change is tried. "
                "A higher --max-workers resumes it."
            )
        return "\n".join([*lines, describe_price(self.body, self.catalog)])

    def shown_request(self) -> Json:
        body = self.changes if self.existing else self.body
        if "env" in body:
            body = body | {"env": shown_variables(body)}
        if self.existing:
            return {"method": "PATCH", "path": f"{lookup.PATH}/{self.existing['id']}", "body": body}
        return {"method": "POST", "path": lookup.PATH, "body": body}


def _earlier(before: Json, changes: Json) -> Json:
    values = _CLEARED | {key: value for key, value in before.items() if value is not None}
    return {key: values[key] for key in changes if key in values}


def hide_secrets_of(choices: Choices) -> None:
    lookup.hide_secrets_in(choices.env)
    for secret in URL_SECRETS.findall(choices.package or ""):
        hide_secrets({"PACKAGE_TOKEN": secret})


def propose(
    choices: Choices, existing: Json, environ: Mapping[str, str], findings: Findings
) -> Proposal:
    """Work out the endpoint. An update of the scaling alone checks no settings and asks no hub."""
    from_dotenv = [name for name, value in environ.items() if value and name not in os.environ]
    env = wanted_variables(choices, existing.get("env") or {}, environ, findings)
    settings = lookup.config_of({"env": env}).settings
    body = build_request(choices, existing, env, settings)
    if not _needs_sizing(choices, existing, body):
        catalog = asyncio.run(read_catalog(environ, findings, body["image"]))
    else:
        body, catalog = _sized(choices, existing, body, environ, findings)
        for source in () if body["networkVolumes"] else settings.lora_sources or ():
            if source.startswith(RUNPOD_VOLUME):
                findings.warn(f"LORA_SOURCES has {source}, but there is no volume. Add --volume.")
    if not choices.from_file:
        warn_of_unsent(choices, body["env"], environ, from_dotenv, findings)
    warn_of_local_paths(existing.get("env") or {}, body["env"], findings)
    return Proposal(body | {"env": dict(sorted(body["env"].items()))}, existing, catalog)


def _sized(
    choices: Choices, existing: Json, body: Json, environ: Mapping[str, str], findings: Findings
) -> tuple[Json, Catalog]:
    """Check the model and the settings, and choose the image, the GPUs and the disk for them."""
    # A file is judged alone. This machine only lends its token, to read the model's size.
    token = {name: environ[name] for name in variables("hf_token") if name in environ}
    config = _local_config(body["env"], token if choices.from_file else environ, findings)
    findings.raise_errors()
    model = needs = None
    if config.get("model"):
        model, needs = _read(choices, body["env"], config)
        _send_token_if_needed(choices, body["env"], config)
    else:
        _require_a_baked_model(choices, existing)
    described = model.config if model else {}
    images = usable_images(_images(choices, existing, body), described, config)
    if existing and body["image"] in images[:1]:
        del images[1:]  # A lack of hosts does not move an endpoint to another release.
    catalog = find_hosts(choices, images, described, needs, existing | body, environ, findings)
    plan = Plan(needs, catalog) if needs else None
    gpu = choose_gpu(choices, existing, catalog, plan, findings)
    if catalog.image != body["image"]:
        choices = choices.model_copy(update={"image": catalog.image})
    sequences = plan.sequences(gpu) if plan else None
    body = build_request(choices, existing, body["env"], lookup.config_of(body).settings, sequences)
    body["gpu"] |= gpu
    _make_room(choices, existing, body, model.weights_bytes if model else None)
    return body, catalog


def _images(choices: Choices, existing: Json, body: Json) -> list[str]:
    """The images to choose among, in order. Only a new model may move an endpoint to another."""
    is_free = is_stock(body["image"]) and not choices.image and _has_new_model(existing, body)
    return list(dict.fromkeys([body["image"], *(IMAGES if is_free else ())]))


def _has_new_model(existing: Json, body: Json) -> bool:
    old, new = (lookup.config_of(endpoint).text("model") for endpoint in (existing, body))
    return not existing or old != new


def _needs_sizing(choices: Choices, existing: Json, body: Json) -> bool:
    gpu = existing.get("gpu")
    return bool(
        not gpu
        or choices.concurrency
        or (choices.model and not choices.from_file)
        or choices.gpu not in (None, ",".join(gpu["pools"]))
        or choices.gpus not in (None, gpu.get("count", 1))
        or body["env"] != (existing.get("env") or {})
        or body["networkVolumes"] != existing["networkVolumes"]
        or body["image"] != existing.get("image")
        or (choices.from_file and lookup.is_load_balancer(body) and not choices.requests_per_worker)
    )


def _local_config(env: Mapping[str, str], environ: Mapping[str, str], findings: Findings) -> Config:
    """The workers' settings, as far as this machine can read them, with its caches and token."""
    here = {name: value for name, value in environ.items() if not is_setting(name)}
    sent = {name: text for name, text in settings_in(env).items() if not lookup.is_reference(text)}
    if (path := sent.get("VLLM_CONFIG_FILE")) and not os.path.exists(os.path.expanduser(path)):
        findings.warn(f"The estimate leaves out VLLM_CONFIG_FILE, as this machine has no {path}.")
        del sent["VLLM_CONFIG_FILE"]
    token = Config(sent).text("hf_token") or Config(environ).text("hf_token")
    own = {"HF_TOKEN": token} if token and not lookup.is_reference(token) else {}
    return Config(here | sent | own, findings)


def _has_token(env: Mapping[str, str]) -> bool:
    return bool(Config(env).get("hf_token"))


def _read(choices: Choices, env: Json, config: Config) -> tuple[Model | None, Needs | None]:
    """Read as much of the model as this machine can."""
    model = None
    try:
        model = read_model(config)
        return model, read_needs(model, config, choices.context, choices.concurrency or 1)
    except CannotSize as reason:
        config.findings.warn(reason.message)
    except StartupError as error:
        if config.findings.problems or config.get("hf_token") or not _has_token(env):
            raise
        config.findings.warn(f"Only the workers have a token, so nothing is sized. {error.message}")
    return model, None


def _send_token_if_needed(choices: Choices, env: Json, config: Config) -> None:
    """Add this machine's HF_TOKEN to `env`, if that has none and the hub demands one, or stop."""
    if _has_token(env):
        return
    from podllm.models.access import needs_token  # The hub's client reads the settings on import.

    if closed := next(filter(needs_token, list_model_refs(config)), None):
        token = config.text("hf_token")
        if not token or choices.from_file or set(choices.unset) & set(variables("hf_token")):
            raise InvalidRequest(
                f"{closed} is gated or private, and the workers would have no HF_TOKEN. Set it to "
                "one of RunPod's secrets, as in '{{ RUNPOD_SECRET_hf }}', or send the token of "
                '`hf auth login` with --env HF_TOKEN="$(hf auth token)".'
            )
        env["HF_TOKEN"] = token


def _make_room(choices: Choices, existing: Json, body: Json, weights: int | None) -> None:
    """Raise the disk and the time to start in `body` for new weights, unless they were chosen."""
    old, new = lookup.config_of(existing), lookup.config_of(body)
    is_new = _has_new_model(existing, body)
    pools = (existing.get("gpu") or {}).get("pools")
    has_outgrown = not choices.gpu and body["gpu"]["pools"] != pools
    has_lost_volume = existing.get("networkVolumes") and not body["networkVolumes"]
    if not choices.disk and (is_new or has_outgrown or has_lost_volume):
        body["disk"] = max(body["disk"] or 0, disk_gb(weights, bool(body["networkVolumes"])))
    limit = (existing.get("env") or {}).get(INIT_TIMEOUT)
    is_chosen = INIT_TIMEOUT in choices.env or body["env"].get(INIT_TIMEOUT) != limit
    if not is_chosen and (is_new or old.settings.startup_timeout != new.settings.startup_timeout):
        body["env"][INIT_TIMEOUT] = str(start_seconds(weights, new.settings))


def _require_a_baked_model(choices: Choices, existing: Json) -> None:
    had_one = any(name in (existing.get("env") or {}) for name in variables("model"))
    if is_stock(choices.image) or (not choices.image and (had_one or choices.package)):
        raise InvalidRequest(
            "Name the model, as in `podllm deploy Qwen/Qwen3-8B`, or set MODEL_NAME. "
            "Only an image with a model baked in needs none."
        )
