"""OpenAI's requests and responses, for both the server and batch jobs."""
