"""From the settings and the command line to what RunPod will be asked for."""

from collections.abc import Mapping
from dataclasses import dataclass

from podllm.client import lookup
from podllm.client.management import Json
from podllm.config import Config, Findings
from podllm.config.aliases import variables
from podllm.config.settings import RUNPOD_VOLUME
from podllm.deploy.describe import aligned, describe_price, facts, list_changes, shown_variables
from podllm.deploy.hardware import choose_gpu
from podllm.deploy.needs import read_needs
from podllm.deploy.plan import Plan
from podllm.deploy.pools import Catalog
from podllm.deploy.request import Choices, build_request
from podllm.deploy.stock_image import URL_SECRETS
from podllm.deploy.variables import settings_in, warn_of_local_things, with_setting
from podllm.errors import InvalidRequest
from podllm.models.shape import CannotSize
from podllm.system.logs import hide_secrets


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

    def describe(self) -> str:
        """What will be made or changed, and its price."""
        if not self.existing:
            lines = [f"Create {self.body['name']}:", *aligned(facts(self.body))]
        else:
            title = f"{self.existing['name']} ({self.existing['id']})"
            changes = list_changes(self.existing, self.changes)
            lines = [f"Update {title}:", *changes] if self.changes else [f"{title} is up to date."]
        return "\n".join([*lines, describe_price(self.body, self.catalog)])

    def shown_request(self) -> Json:
        body = {**self.body, "env": shown_variables(self.body)}
        return {"method": "POST", "path": lookup.PATH, "body": body}


def hide_secrets_of(choices: Choices, environ: Mapping[str, str]) -> None:
    hide_secrets(environ)
    hide_secrets(choices.env)
    for secret in URL_SECRETS.findall(choices.package or ""):
        hide_secrets({"PACKAGE_TOKEN": secret})


def propose(
    choices: Choices,
    existing: Json,
    environ: Mapping[str, str],
    catalog: Catalog,
    findings: Findings,
) -> Proposal:
    given = with_setting({**environ, **choices.env}, "model", choices.model)
    given = with_setting(given, "max_model_len", choices.context)
    settings = Config(given, findings).settings
    if settings.max_concurrency and (choices.concurrency or 0) > settings.max_concurrency:
        given = with_setting(given, "max_concurrency", choices.concurrency)
        settings = Config(given, findings).settings
    findings.raise_errors()
    sent = settings_in(given)
    warn_of_local_things(environ, {**sent, **choices.env}, findings)

    plan = None
    if Config(sent, findings).get("model"):
        # Where --env names one of RunPod's secrets, this machine goes on using its own token.
        here = {name: environ[name] for name in environ if given.get(name, "").startswith("{{")}
        try:
            needs = read_needs(
                Config(given | here, findings), choices.context, choices.concurrency or 1
            )
            plan = Plan(needs, catalog)
        except CannotSize as reason:
            findings.warn(reason.message)
    else:
        _require_a_baked_model(choices, existing)

    body = build_request(
        choices,
        existing,
        sent=sent,
        settings=settings,
        gpu=choose_gpu(choices, existing, catalog, plan, findings),
        weights_bytes=plan.needs.weights_bytes if plan else None,
    )
    for source in () if body["networkVolumes"] else settings.lora_sources or ():
        if source.startswith(RUNPOD_VOLUME):
            findings.warn(f"LORA_SOURCES has {source}, but there is no volume. Add --volume ID.")
    return Proposal(body, existing, catalog)


def _require_a_baked_model(choices: Choices, existing: Json) -> None:
    had_one = any(name in (existing.get("env") or {}) for name in variables("model"))
    if not choices.image and (had_one or choices.package or not existing):
        raise InvalidRequest(
            "Name the model, as in `podllm deploy Qwen/Qwen3-8B`, or set MODEL_NAME; also in an "
            "update, which replaces all settings. Only an image with a model baked in needs none."
        )
