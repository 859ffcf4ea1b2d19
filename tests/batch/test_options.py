import json
import pickle
import shlex
import socket
from pathlib import Path

import pytest

from podllm.batch.identity import deciding_options, revisions_of
from podllm.batch.job_defaults import JobDefaults
from podllm.batch.options import read_options
from podllm.batch.preview import describe_options
from podllm.batch.ray.actor import for_actors
from podllm.batch.ray.pipeline import check_address, gpus_per_engine
from podllm.errors import InvalidRequest, ServerError
from tests.support.ports import reserved_port


def options(flags="", **environ):
    return read_options(shlex.split(f"in.txt --output out.jsonl {flags}"), {}, environ)


def from_file(tmp_path, content, flags="", **environ):
    (tmp_path / "batch.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return read_options([str(tmp_path / "batch.json"), *shlex.split(flags)], {}, environ)


def test_flags_are_sorted_into_sampling_job_and_engine_options():
    given = options(
        "--model m --max-new-tokens 8 --top-k -1 --seed=3 --no-detokenize --apply-chat-template "
        "--stop-token-ids 1,2 --bad-words x --bad-words y --enforce-eager --max_model_len 512"
    )
    assert given.defaults.sampling == {
        "max_tokens": 8,
        "top_k": -1,
        "seed": 3,
        "detokenize": False,
        "stop_token_ids": [1, 2],
        "bad_words": ["x", "y"],
    }
    assert given.defaults.fields == {"apply_chat_template": True}
    assert given.engine == {"model_name": "m", "enforce_eager": True, "max_model_len": "512"}


@pytest.mark.parametrize(("flag", "stop"), [("', '", [", "]), ("""'["\\n", "."]'""", ["\n", "."])])
def test_a_stop_flag_is_one_text_or_a_json_list(flag, stop):
    assert options(f"--stop {flag}").defaults.sampling == {"stop": stop}


def test_a_flag_wins_over_the_file_and_the_file_over_the_environment(tmp_path):
    content = {"input": "in.txt", "output": "out.csv", "max_new_tokens": 2, "top_k": 2}
    environ = {"MAX_TOKENS": "1", "TOP_K": "1", "TEMPERATURE": ' "0.5" ', "SEED": "None"}
    given = from_file(tmp_path, content, "--max-tokens 3 --output other.json", **environ)
    assert given.defaults.sampling == {"max_tokens": 3, "top_k": 2, "temperature": 0.5}
    assert given.output == Path("other.json")


@pytest.mark.parametrize(("distributed", "instances"), [(True, 2), (False, None)])
def test_an_lmflow_file_is_understood(tmp_path, distributed, instances):
    given = from_file(
        tmp_path,
        {
            "model_name_or_path": "m",
            "dataset_path": "data",
            "results_path": "out.json",
            "use_vllm": True,
            "save_results": True,
            "preprocessing_num_workers": 4,
            "enable_decode_inference_result": False,
            "num_output_sequences": 2,
            "enable_distributed_inference": distributed,
            "vllm_inference_batch_size": 5,
            "distributed_inference_num_instances": 2,
            "vllm_tensor_parallel_size": 2,
            "inference_gpu_memory_utilization": 0.5,
            "inference_results_path": None,
        },
    )
    assert (given.inputs, given.output) == (["data"], Path("out.json"))
    assert (given.batch_size, given.instances) == (5, instances)
    assert given.defaults.sampling == {"detokenize": False, "n": 2}
    engine = {"model_name": "m", "tensor_parallel_size": 2, "gpu_memory_utilization": 0.5}
    assert given.engine == engine


@pytest.mark.parametrize(
    "content", [["a"], {"prompt": "a"}, {"type": "text_only", "instances": [{"text": "a"}]}]
)
def test_a_json_data_set_is_not_taken_for_options(tmp_path, content):
    assert from_file(tmp_path, content, "--output out.json").inputs == [
        str(tmp_path / "batch.json")
    ]
    with pytest.raises(InvalidRequest, match=r"No (in|out)put is named"):
        from_file(tmp_path, content)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-tokens 10.5", "max_tokens must be a whole number"),
        ("--max-tokns 1", "Did you mean max_tokens"),
        ("--batch-size 0", "batch_size must be a whole number of at least 1"),
        ("--n 1 --n 2", "n is given twice"),
        ("--stop a b", r"Name files that exist.*in.txt, b"),
        ("--endpoint x --dtype half --instances 2", "dtype, instances cannot go with --endpoint"),
        ("--column title --column body", r'--template "\{title\} \{body\}"'),
        ("--column a --template {b}", "Give one"),
        ("--template {a} --template {b}", "template is given twice"),
        ("--template @missing.txt", "template cannot be read from missing.txt"),
        ("--schema missing.json", "schema cannot be read from missing.json"),
        ("""--schema '{"type": "string"}' --guided-regex a""", "two constraints"),
        ("--embed --n 2 --system a", "n, system cannot go with --embed"),
        ("--dimensions 8", "only with --embed"),
        ("--dataset_path other.txt", "got in.txt, other.txt"),
        ("--api-key k", "only with --endpoint"),
    ],
)
def test_a_bad_option_is_refused_by_name(flags, message):
    with pytest.raises(InvalidRequest, match=message):
        options(flags)


def test_only_what_decides_the_answers_is_recorded_wherever_it_was_set():
    by_flags = options("--model m --dtype float32 --max-new-tokens 8 --max-num-seqs 4 --window 9")
    by_variables = options(
        "--instances 2", MODEL_NAME="m", VLLM_EXTRA_ARGS="--dtype float32", MAX_TOKENS="8"
    )
    recorded = {"model": "m", "dtype": "float32", "max_tokens": 8}
    assert deciding_options(by_flags, None) == deciding_options(by_variables, None) == recorded


@pytest.mark.parametrize(
    "name",
    [
        *("use_minference", "minference_density", "load_format", "mm_processor_kwargs"),
        *("structured_outputs_config", "disable_sliding_window", "lora_sources", "logprobs_mode"),
        *("logits_processors", "trust_remote_code", "an_option_of_a_later_vllm"),
    ],
)
def test_an_engine_option_is_recorded_unless_it_is_known_to_be_harmless(name):
    assert deciding_options(options(f"--{name} 1"), None) == {name: "1"}


def test_secrets_speed_options_and_other_programs_variables_are_not_recorded():
    flags = "--tensor-parallel-size 2 --gpu-memory-utilization 0.5 --enforce-eager --keep-going"
    variables = {"HF_TOKEN": "t", "VLLM_API_KEY": "k", "EDITOR": "vi", "LOG_LEVEL": "INFO"}
    assert deciding_options(options(flags, **variables), None) == {}


def test_a_model_in_one_file_is_known_by_its_content(tmp_path):
    found = []
    for name, content in [("a.gguf", b"old"), ("b.gguf", b"old"), ("a.gguf", b"new")]:
        (tmp_path / name).write_bytes(content)
        found.append(revisions_of({"model": str(tmp_path / name)}))
    assert found[0] == found[1] != found[2]


def test_each_engine_gets_the_gpus_that_its_parallel_sizes_need():
    assert gpus_per_engine(options("--instances 2"), 8) == 1
    assert gpus_per_engine(options("--instances 2"), 0) == 0
    sharded = options("--instances 2 --pipeline-parallel-size 2", NUM_GPU_SHARD="2")
    assert gpus_per_engine(sharded, 8) == 4
    with pytest.raises(InvalidRequest, match="2 engines need 8 GPUs, and Ray has 4"):
        gpus_per_engine(sharded, 4)


def test_a_wrong_ray_address_is_reported_at_once():
    with reserved_port() as port:
        address = f"127.0.0.1:{port}"
        with pytest.raises(ServerError, match="Nothing answers at RAY_ADDRESS"):
            check_address(address)
        with socket.create_server(("127.0.0.1", port)):
            check_address(address)
    with pytest.raises(InvalidRequest, match="auto or the head's HOST:PORT"):
        check_address(f"ray://{address}")


def test_a_rows_own_options_win_under_any_spelling():
    defaults = JobDefaults({"max_tokens": 8, "n": 2, "seed": 1}, {"apply_chat_template": True})
    row = {"prompt": "a", "max_new_tokens": 3, "sampling_params": '{"n": 1, "seed": null}'}
    job = defaults.native_job(row)
    assert job == {**row, "apply_chat_template": True, "sampling_params": {"n": 1, "seed": 1}}


@pytest.mark.parametrize(
    ("route", "body", "sent"),
    [
        ("/v1/completions", {"max_tokens": 1, "stream": True}, {"max_tokens": 1, "logprobs": 2}),
        ("/v1/chat/completions", {}, {"max_tokens": 8, "logprobs": True, "top_logprobs": 2}),
        ("/v1/responses", {}, {"max_output_tokens": 8, "top_logprobs": 2}),
        ("/v1/embeddings", {}, {}),
    ],
)
def test_an_openai_request_gets_the_commands_options_in_its_routes_terms(route, body, sent):
    defaults = JobDefaults({"max_tokens": 8, "logprobs": 2})
    assert defaults.request_job({"route": route, "body": body})["body"] == sent


def test_an_lmflow_command_is_understood():
    command = (
        "--model_name_or_path m --dataset_path data --output_dir out --output_file_name a.json "
        "--torch_dtype bfloat16 --conversation_template chatml --use_flash_attention True "
        "--use_beam_search False --random_seed 42 --enable_distributed_vllm_inference False"
    )
    given = read_options(command.split(), {}, {})
    assert (given.inputs, given.output, given.instances) == (["data"], Path("out/a.json"), None)
    assert given.engine == {"model_name": "m", "dtype": "bfloat16"}
    assert [note.split()[0] for note in given.notes] == [
        "conversation_template",
        "use_flash_attention",
    ]


def test_texts_and_schemas_come_from_files_whose_content_decides_a_resume(tmp_path):
    (tmp_path / "prompt.txt").write_text("Sum up\r\n{a}\r\n", "utf-8-sig", newline="")
    (tmp_path / "schema.json").write_text('{"type": "string"}')
    given = options(f"--template @{tmp_path}/prompt.txt --schema {tmp_path}/schema.json --limit 2")
    recorded = {"template": "Sum up\n{a}", "schema": {"type": "string"}, "limit": 2}
    assert deciding_options(given, None) == recorded


@pytest.mark.parametrize("flag", ["--system @", "--template @", "--schema "])
def test_a_file_of_an_option_must_be_unicode_whatever_the_input_is(tmp_path, flag):
    (tmp_path / "text").write_bytes("{a}\nПривет".encode("cp1251"))  # noqa: RUF001
    with pytest.raises(InvalidRequest, match=r"text, line 2: .*Save the file as UTF-8\.$"):
        options(f"{flag}{tmp_path}/text --encoding cp1251")


def test_a_file_s_name_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("~template.txt").write_text("Say {word}")
    Path("~wrap.py").write_text("async def wrap(job, call_next): yield")
    flags = "--output ~out.jsonl --template @~template.txt --wrap ~wrap.py:wrap"
    given = read_options(["~in.txt", *flags.split()], {}, {})
    assert (given.inputs, given.output) == (["~in.txt"], Path("~out.jsonl"))
    assert given.wrap.path == str(tmp_path / "~wrap.py")


def test_a_json_data_set_is_read_in_the_named_encoding(tmp_path):
    (path := tmp_path / "rows.json").write_bytes('{"prompt": "é"}'.encode("cp1252"))
    flags = ["--output", "out.json", "--encoding", "cp1252"]
    assert read_options([str(path), *flags], {}, {}).inputs == [str(path)]


def test_sampling_variables_do_not_stand_in_the_way_of_embedding():
    given = options("--embed --truncate-prompt-tokens -1 --dimensions 8", MAX_TOKENS="5")
    assert given.defaults.embedding == {"truncate_prompt_tokens": -1, "dimensions": 8}


def test_every_option_in_force_is_shown_with_its_source(tmp_path, monkeypatch):
    monkeypatch.setenv("N", "12")
    content = {"input": "in.txt", "output": "out.csv", "hf_token": "secret"}
    given = from_file(tmp_path, content, "--seed 1", N="12", MODEL_NAME="m")
    lines = [line.strip() for line in describe_options(given)]
    assert {
        "n = 12, from the variable N",
        "model = m, from MODEL_NAME in .env",
        "seed = 1, from a flag",
        f"hf_token = [hidden], from {tmp_path / 'batch.json'}",
    } <= set(lines)


def test_rays_actors_get_only_the_settings_of_podllm_vllm_and_the_hub():
    sent = {"MAX_NUM_SEQS": "4", "DEFAULT_MAX_TOKENS": "9", "HF_TOKEN": "t", "VLLM_CPU_X": "1"}
    others = ["AWS_SECRET_ACCESS_KEY", "RUNPOD_API_KEY", "PODLLM_API_KEY", "VLLM_API_KEY", "PATH"]
    given = for_actors(options(**sent, **dict.fromkeys(others, "zq-value")))
    assert given.environ == sent
    assert b"zq-value" not in pickle.dumps(given)


def test_a_cache_salt_goes_with_every_kind_of_row_and_is_neither_shown_nor_stored():
    given = options("--cache-salt zq-salt")
    assert given.defaults.native_job({})["sampling_params"] == {"cache_salt": "zq-salt"}
    for route in ("/v1/embeddings", "/v1/messages"):
        job = given.defaults.request_job({"route": route, "body": {}})
        assert job["body"] == {"cache_salt": "zq-salt"}
    assert options("--embed --cache-salt s").defaults.embedding == {"cache_salt": "s"}
    assert "zq-salt" not in str([*describe_options(given), deciding_options(given, None)])
