name: Free disk space
description: torch and the vLLM image do not fit beside a hosted runner's unused toolchains.
runs:
  using: composite
  steps:
    - if: runner.environment == 'github-hosted'
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /usr/share/swift
      shell: bash
