"""The container's entry. To add your own logic, see examples/guardrail.py."""

import podllm

if __name__ == "__main__":
    podllm.run()
