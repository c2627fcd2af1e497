"""Shared ways to grow a tree, for any drafter that can score the tokens after a node."""
