"""The job loop and RunPod's worker protocol. It knows a handler and a queue, and no text."""

from podllm.worker.fitness import FitnessChecks
from podllm.worker.loop import answer_with_error, work
from podllm.worker.runpod_queue import RunPodQueue
from podllm.worker.sdk_loop import work_under_sdk

__all__ = ["FitnessChecks", "RunPodQueue", "answer_with_error", "work", "work_under_sdk"]
