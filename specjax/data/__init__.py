"""Reads users' files of prompts."""
