"""`specjax serve`: OpenAI's API over HTTP. It needs the extra `serve`."""
