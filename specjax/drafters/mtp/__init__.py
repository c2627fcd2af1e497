"""Multi-token prediction (DeepSeek-V3, arXiv 2412.19437), and other drafters that models ship."""
