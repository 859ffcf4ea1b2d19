"""Overrides of vLLM, and uses of its private names, that belong to no one feature.

A guard keeps jobs safe or right, and stops the start if its target is gone. A speed-up applies only
where `speed_ups_apply`, and imports vLLM's internals only then.
"""
