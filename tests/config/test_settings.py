import subprocess
import sys

import pytest

from podllm.config import Config, Findings, resolve


def read(**environ):
    config = Config(environ)
    return config.settings, config.findings


@pytest.mark.parametrize(
    ("variable", "text", "field", "value"),
    [
        ("MAX_CONCURRENCY", " '7' ", "max_concurrency", 7),
        ("MAX_CONCURRENCY", "7.0", "max_concurrency", 7),
        ("MAX_CONCURRENCY", "None", "max_concurrency", None),
        ("MAX_CONCURRENCY", "null", "max_concurrency", None),
        ("MAX_CONCURRENCY", "Auto", "max_concurrency", None),
        ("MAX_CONCURRENCY", '""', "max_concurrency", None),
        ("STREAM_FLUSH_MS", "0", "stream_flush_ms", 0),
        ("USE_FULL_METRICS", "Off", "use_full_metrics", False),
        ("LOAD_BALANCER", "YES", "load_balancer", True),
        ("OUTPUT_FORMAT", "OpenAI", "output_format", "openai"),
        ("LOG_LEVEL", "warn", "log_level", "WARNING"),
        ("ALLOWED_ROUTES", "/health, /version", "allowed_routes", ("/health", "/version")),
        ("ALLOWED_ROUTES", '"/health", "/version"', "allowed_routes", ("/health", "/version")),
        ("ALLOWED_ROUTES", '["/health"]', "allowed_routes", ("/health",)),
        ("LORA_SOURCES", "/data/a, org/*, me/", "lora_sources", ("/data/a", "org", "me")),
        ("MODEL", "org/model", "model_name", "org/model"),
        ("BASE_PATH", "/data", "model_base_path", "/data"),
        ("MIN_BATCH_SIZE", "4", "default_min_batch_size", 4),
        ("BATCH_SIZE_GROWTH_FACTOR", "1.5", "default_batch_size_growth_factor", 1.5),
        ("VLLM_STARTUP_TIMEOUT", "90", "startup_timeout", 90),
        ("DISABLE_LOG_REQUESTS", "false", "enable_log_requests", True),
        ("DISABLE_LOGGING_REQUEST", "false", "enable_log_requests", False),
        ("VLLM_EXTRA_ARGS", "--enable-log-requests", "enable_log_requests", True),
    ],
)
def test_a_value_with_one_clear_meaning_is_accepted(variable, text, field, value):
    read_settings, findings = read(**{variable: text})
    assert getattr(read_settings, field) == value
    assert findings == Findings()


def test_all_bad_values_are_reported_and_keep_their_defaults():
    read_settings, findings = read(
        MAX_CONCURRENCY="0",
        JOB_LOOP="fast",
        USE_FULL_METRICS="maybe",
        VLLM_STARTUP_TIMEOUT="nan",
        DEFAULT_MAX_TOKENS="5",
    )
    assert sorted(findings.errors) == [
        "JOB_LOOP must be one of podllm, sdk, got 'fast'.",
        "MAX_CONCURRENCY must be a whole number no less than 1, or auto, got '0'.",
        "USE_FULL_METRICS must be true or false (or 1/0, yes/no, on/off), got 'maybe'.",
        "VLLM_STARTUP_TIMEOUT must be a number above 0, got 'nan'.",
    ]
    assert (read_settings.max_concurrency, read_settings.default_max_tokens) == (None, 5)


def test_the_first_chunk_cannot_be_larger_than_the_largest():
    _, findings = read(MIN_BATCH_SIZE="9", DEFAULT_BATCH_SIZE="8")
    assert findings.errors == ["MIN_BATCH_SIZE (9) must be at most DEFAULT_BATCH_SIZE (8)."]


def test_the_volume_is_the_base_path_only_where_it_exists(tmp_path, monkeypatch):
    monkeypatch.setattr(resolve, "RUNPOD_VOLUME", str(tmp_path / "volume"))
    assert read()[0].model_base_path is None
    (tmp_path / "volume").mkdir()
    assert read()[0].model_base_path == str(tmp_path / "volume")


def test_reading_settings_loads_nothing_heavy():
    program = (
        "import sys; from podllm.config import *; Config({}); "
        "print({'vllm', 'torch', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
