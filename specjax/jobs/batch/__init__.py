"""`specjax batch`: answers a file of prompts, and survives being killed."""
