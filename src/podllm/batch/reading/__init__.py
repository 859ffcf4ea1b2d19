"""Turns files of any supported format into rows."""
