"""Block drafters (DFlash and its successors), which score several draft positions in one pass.

A block is the sequence's last token, called the anchor, followed by mask tokens. All kinds share
one backbone. Each kind has its own head, which turns the backbone's output into a tree.
"""
