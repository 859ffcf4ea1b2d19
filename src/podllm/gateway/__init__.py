"""`podllm gateway`: one OpenAI and Anthropic address in front of deployed endpoints.

It is the local endpoint's OpenAI routes and queue, with a relay in the worker's place.
"""
