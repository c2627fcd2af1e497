"""Keeps compiled programs on disk, under keys that are computed without tracing."""
