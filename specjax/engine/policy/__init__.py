"""The shapes of drafts, and the choice among them."""
