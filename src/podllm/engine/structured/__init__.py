"""Structured output at a bounded cost.

A grammar library cannot be interrupted. So every constraint is first compiled in a pool of
processes, which the kernel ends past a budget. The engine then follows those that guidance's own
limits bound, and asks other processes of the pool for the masks of the rest.
"""
