"""`podllm deploy` in its two halves, between which the user is asked."""

import asyncio
from collections.abc import Mapping

from podllm.client import lookup
from podllm.client.management import Api, Json, has_account
from podllm.config import Findings
from podllm.deploy import endpoints, package
from podllm.deploy.choices import Choices
from podllm.deploy.describe import snippets
from podllm.deploy.first_answer import StartWatch
from podllm.deploy.proposal import Proposal, propose
from podllm.errors import PodllmError

_COLD_CALLS = "Try it from a shell or from Python. During a cold start, such a call may time out."


def prepare(
    choices: Choices, environ: Mapping[str, str], findings: Findings, *, needs_key: bool
) -> Proposal:
    """Work out the request. With no key, the endpoint is taken to be new."""

    async def find() -> Json:
        async with Api(environ) as api:
            return await lookup.find(api, choices.name) or {}

    existing = asyncio.run(find()) if needs_key or has_account(environ) else {}
    lookup.hide_secrets_in(existing.get("env"))
    choices = package.pinned(choices, existing)
    return propose(choices, existing, environ, findings)


async def apply(proposal: Proposal, environ: Mapping[str, str], wait: float) -> Json:
    """Create or update the endpoint, and prove it or undo the update. Return its id and URL."""
    is_tried = bool(wait) and not proposal.is_paused
    async with Api(environ) as api:
        endpoint = proposal.existing or await endpoints.create(api, proposal.body)
        replaced = []
        if is_tried and proposal.is_release:
            replaced = await endpoints.list_workers(api, endpoint)
        changes = proposal.trial if replaced else proposal.changes
        if proposal.existing and changes:
            await endpoints.update(api, endpoint, changes)
        target = lookup.target_of(endpoint, environ)
        print(f"{endpoint['name']} has the id {endpoint['id']}, and is at {target.url}", flush=True)
        if is_tried:
            watch = StartWatch(api, endpoint, replaced if proposal.existing else None)
            try:
                question = await watch.first_answer(target, wait)
            except PodllmError as error:
                outcome = await _undo(api, proposal, endpoint, changes)
                raise type(error)(f"{error.message}\n{outcome}") from None
            except asyncio.CancelledError:
                print("The endpoint keeps the new settings, which are not proved.", flush=True)
                raise
            if changes != proposal.changes:
                print("Proved. ON_STARTUP_ERROR=exit, which guarded callers, is now taken off.")
                await endpoints.update(api, endpoint, {"env": proposal.body["env"]})
            if question:
                examples = snippets(target, question.route, question.body)
                print(f"It answers. {_COLD_CALLS}\n\n{examples}")
            else:
                print("A worker is up. It takes neither chat, completions nor embeddings.")
    return {"id": endpoint["id"], "name": endpoint["name"], "url": target.url}


async def _undo(api: Api, proposal: Proposal, endpoint: Json, changes: Json) -> str:
    """Put back what a failed release replaced, and say what state the endpoint is in."""
    if not proposal.is_release:
        return (
            "The endpoint remains, and its workers are billed while they run. "
            f"Deploy again, or run `podllm delete {endpoint['id']}`."
        )
    try:
        await endpoints.update(api, endpoint, proposal.undoing(changes))
    except PodllmError as error:
        return f"The update could not be undone, so the new settings remain. {error.message}"
    return "The update was undone: the previous settings are back. --wait 0 updates without proof."
