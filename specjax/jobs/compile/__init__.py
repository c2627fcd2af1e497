"""`specjax compile`: an engine's programs for accelerators that need not be here."""
