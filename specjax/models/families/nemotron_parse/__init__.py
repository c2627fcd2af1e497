"""Nemotron Parse, which reads images of documents."""
