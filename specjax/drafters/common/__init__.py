"""What several kinds of drafter share."""
