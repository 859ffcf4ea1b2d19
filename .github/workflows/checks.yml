# The slow checks, which download gigabytes. Each week too, since vLLM's newest release changes.
name: Check the image, the GPU start and vLLM's newest release

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/set-up
      - run: sudo apt-get update && sudo apt-get install -y buildah debian-archive-keyring debootstrap
      - run: sudo make check-image

  gpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/set-up
      - run: make check-gpu

  vllm:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/set-up
      - run: make check-vllm
