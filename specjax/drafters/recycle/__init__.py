"""The default drafter, which needs no training."""
