from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.engine


def test_logprob_token_ids_are_refused_only_on_the_older_model_runner():
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError

    from podllm.engine.runtime.guards import check_params

    def check(**runner):
        config = SimpleNamespace(speculative_config=None, **runner)
        check_params(SamplingParams(logprob_token_ids=[1]), config, tokenizer=None)

    check(use_v2_model_runner=True)
    check()  # After vLLM 0.32, there is no choice of runner.
    with pytest.raises(VLLMValidationError, match="V2 model runner"):
        check(use_v2_model_runner=False)
