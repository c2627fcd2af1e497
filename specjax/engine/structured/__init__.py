"""Answers that a program can use: grammars, tool calls and reasoning."""
