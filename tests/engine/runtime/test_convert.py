from podllm.jobs.sampling import Sampling, read_sampling

# vLLM's plumbing and debugging fields, which a job may not set.
INTERNAL = {
    *("flat_logprobs", "output_kind", "output_text_buffer_length", "skip_clone", "stream_interval"),
    *("skip_reading_prefix_cache", "routed_experts_prompt_start", "trace_decode_token_ids"),
    *("prompt_logprob_token_ids", "prompt_logprob_start"),
}


def test_every_field_of_vllms_is_in_the_table_or_internal():
    from podllm.engine.runtime.convert import VLLM_FIELDS

    public = {name for name in VLLM_FIELDS if not name.startswith("_")}
    assert public - INTERNAL - set(Sampling.model_fields) == set()
    assert set(Sampling.model_fields) - public == {
        *(
            "best_of",
            "cache_salt",
            "use_beam_search",
            "length_penalty",
            "early_stopping",
            "truncate_prompt_tokens",
        )
    }


def test_unset_fields_take_the_models_own_defaults():
    from podllm.engine.runtime.convert import to_sampling_params

    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "stop_token_ids": [2]}
    sampling = read_sampling({"top_p": 1, "top_k": None, "stop_token_ids": 5, "max_tokens": 4})
    params = to_sampling_params(sampling, defaults, stream=False)
    assert (params.temperature, params.top_p, params.top_k) == (0.6, 1.0, 20)
    assert params.stop_token_ids == [5, 2]


def test_chosen_tokens_stand_in_for_the_likeliest():
    from vllm.logprobs import Logprob

    from podllm.engine.runtime.convert import logprob_lists

    position = {4: Logprob(-0.5), 28: Logprob(-1.0, 2, ","), 9: Logprob(float("-inf"), 3, "x")}
    assert logprob_lists([4], [position], read_sampling({"logprob_token_ids": [9, 28]})) == {
        "logprobs": [-0.5],
        "top_logprobs": [
            [
                {"token": "x", "token_id": 9, "logprob": -9999},
                {"token": ",", "token_id": 28, "logprob": -1.0},
            ]
        ],
    }
