"""`podllm deploy` in its two halves, between which the user is asked."""

import asyncio
from collections.abc import Mapping

from podllm.client import lookup
from podllm.client.management import Api, Json
from podllm.config import Findings
from podllm.deploy import endpoints
from podllm.deploy.describe import snippets
from podllm.deploy.first_answer import StartWatch
from podllm.deploy.pools import read_catalog
from podllm.deploy.proposal import Proposal, propose
from podllm.deploy.request import Choices
from podllm.errors import PodllmError

_COLD_CALLS = "Try it from a shell or from Python. During a cold start, such a call may time out."


def prepare(
    choices: Choices, environ: Mapping[str, str], findings: Findings, *, as_new: bool
) -> Proposal:
    """Work out the request. `as_new` does not look for an existing endpoint, so needs no key."""

    async def find() -> Json | None:
        async with Api(environ) as api:
            endpoint = await lookup.find(api, choices.name)
        lookup.hide_secrets_in(endpoint and endpoint.get("env"))
        return endpoint

    existing = None if as_new else asyncio.run(find())
    catalog = asyncio.run(read_catalog(environ, findings, choices.image))
    return propose(choices, existing or {}, environ, catalog, findings)


async def apply(proposal: Proposal, environ: Mapping[str, str], wait: float) -> Json:
    """Create or update the endpoint, and wait for its answer. Return its id, name and URL."""
    async with Api(environ) as api:
        endpoint = proposal.existing or await endpoints.create(api, proposal.body)
        if proposal.existing and proposal.changes:
            endpoint = await endpoints.update(api, endpoint, proposal.changes)
        target = lookup.target_of(endpoint, environ)
        print(f"{endpoint['name']} has the id {endpoint['id']}, and is at {target.url}", flush=True)
        if wait:
            try:
                question = await StartWatch(api, endpoint).first_answer(target, wait)
            except PodllmError as error:
                raise type(error)(
                    f"{error.message}\nThe endpoint remains, and its workers are billed while they "
                    f"run. Deploy again, or run `podllm delete {endpoint['id']}`."
                ) from None
            if question:
                examples = snippets(target, question.route, question.body)
                print(f"It answers. {_COLD_CALLS}\n\n{examples}")
            else:
                print("A worker is up. It takes neither chat, completions nor embeddings.")
    return {"id": endpoint["id"], "name": endpoint["name"], "url": target.url}
