"""Turns a conversation into token ids, with none of it dropped and no control token injected."""
