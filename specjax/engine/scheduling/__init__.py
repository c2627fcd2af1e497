"""Decides what each step runs, and which pages of the KV cache it uses."""
