"""Settles what a drafter's config leaves open, by scoring each reading against the target."""
