"""From prompts and options to requests that are ready to run."""
