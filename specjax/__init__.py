"""Speculative decoding in JAX: the target model's own text, sooner."""

from specjax.core.errors import SpecjaxError
from specjax.drafters.protocol import Drafter
from specjax.drafters.registry import Draft
from specjax.engine.convenience import generate
from specjax.engine.engine import Engine
from specjax.engine.prompts import Request
from specjax.engine.results import Result

__version__ = "0.1.0"
__all__ = ["Draft", "Drafter", "Engine", "Request", "Result", "SpecjaxError", "generate"]
