"""Paged attention over draft trees, for TPUs (`tpu`) and Hopper GPUs (`gpu`).

Both modules have `attend`, `objection` and `PAGE_SIZE`. They are private to specjax.
"""
