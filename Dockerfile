ARG VLLM_VERSION=v0.36.0
ARG BASE_IMAGE=vllm/vllm-openai:${VLLM_VERSION}
FROM ${BASE_IMAGE}
WORKDIR /app

# More packages, such as a vLLM plugin for a quantization format.
ARG EXTRA_PACKAGES=""
COPY pyproject.toml README.md LICENSE ./
COPY builder builder
COPY src src
RUN python3 -m builder.install_in_image

# With MODEL_NAME, the weights are baked in. These are recorded beside the weights and are no ENV,
# so that an endpoint which names another model inherits none of them.
ARG MODEL_NAME=""
ARG MODEL_REVISION=""
# hadolint ignore=DL3064 # A tokenizer is no secret token.
ARG TOKENIZER_NAME="" TOKENIZER_REVISION=""
ARG QUANTIZATION=""
ARG TRUST_REMOTE_CODE=""
ARG LORA_MODULES=""
ARG SPECULATIVE_CONFIG=""
ARG HF_ENDPOINT
RUN --mount=type=secret,id=HF_TOKEN python3 -m builder.bake_model /run/secrets/HF_TOKEN

# Last, so that a change to your own logic rebuilds nothing above.
COPY handler.py ./
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["python3", "/app/handler.py"]
CMD []
