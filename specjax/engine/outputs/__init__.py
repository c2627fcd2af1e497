"""From the tokens of each step to text and results."""
