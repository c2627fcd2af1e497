"""Types that every layer shares.

Axis names in shape annotations:

    batch     sequences in a pass            nodes    nodes of a tree, root included
    rows      tokens per sequence in a pass  path     nodes from the root to a leaf
    context   tokens a sequence can hold     pages    entries of a page table
    embed     width of the residual stream   vocab    the target's vocabulary
    heads     query heads                    kv       key/value heads
    dim       width of a head                pairs    rotated pairs of a head
"""
