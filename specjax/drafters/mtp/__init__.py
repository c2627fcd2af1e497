"""Multi-token prediction (DeepSeek-V3, arXiv 2412.19437): more layers of the target's kind."""
