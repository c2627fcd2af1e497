"""`specjax serve`: answers OpenAI's API over HTTP."""

import argparse
import gc
import importlib.util
import signal
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.cli.cluster import add_cluster_flags, joined
from specjax.cli.flags import (
    add_batch_flag,
    add_drafting_flags,
    add_model_flags,
    add_option_flags,
    merge_drafter_options,
)
from specjax.cli.terminal import report
from specjax.engine.config import take_engine_options
from specjax.engine.engine import Engine
from specjax.engine.inputs.chat.template import check_template_syntax
from specjax.engine.inputs.options import check_options
from specjax.openai_format.requests import default_temperature
from specjax.ops.platforms.select import platform_for
from specjax.utils.errors import SpecjaxError, check_integer

_EXTRA = "starlette", "uvicorn", "prometheus_client"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs a key (default: %(default)s)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    keys = "a key that clients must give; repeatable (default: those of SPECJAX_API_KEY)"
    add("--api-key", action="extend", nargs="+", default=[], metavar="KEY", help=keys)
    add("--served-model-name", metavar="NAME", default=None, help="the model's name in responses")
    queue = "most answers that may wait (default: %(default)s)"
    add("--max-queue", type=int, default=1024, metavar="N", help=queue)
    add_batch_flag(add_model_flags(parser))
    add_drafting_flags(parser)
    defaults = parser.add_argument_group("for all requests")
    add_option_flags(defaults, ["chat_template", "chat_template_kwargs", "generation_config"])
    add_cluster_flags(parser)


def run(
    model: str,
    host: str,
    port: int,
    api_key: list[str],
    served_model_name: str | None,
    max_queue: int,
    **options: Any,
) -> None:
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise SpecjaxError(
            "The server needs more packages. Install specjax with the extra [serve]."
        )
    from specjax.serving.access import Address, read_keys
    from specjax.serving.server import Server, Settings

    keys = read_keys(api_key)
    address = Address.resolve(host, port, has_keys=bool(keys))
    check_integer("--max-queue", max_queue, 0)
    merge_drafter_options(options)
    with joined(options):
        engine_options = take_engine_options(options)
        defaults = check_options(options, "serve")
        check_template_syntax(defaults.get("chat_template"))
        hosts = platform_for(engine_options).devices.hosts
        with hosts.all_or_none():
            listener = address.bind() if hosts.leads else None
        target = Checkpoint.of_target(model, engine_options)
        config = target.generation_config.with_values(**defaults.get("generation_config", {}))
        defaults["temperature"] = default_temperature(config)
        engine = Engine(target, **engine_options)
        engine.prepare([0], defaults, "serve")  # raises for options that would fail every request

        settings = Settings(served_model_name or model, keys, max_queue, defaults)
        server = Server(engine, settings, listener)
        server.warm_up()
        gc.freeze()  # or each full collection would pause the answers to search all of JAX
        _stop_on_signals(server)
        if listener:
            report(f"Serving {settings.model} at {address.listen(listener)}/v1")
        server.run()


def _stop_on_signals(server: Any) -> None:
    """The first signal lets the running answers finish. After it, Ctrl-C ends them."""

    def stop(number: int, frame: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        server.stop()
        report("Stopping once the running answers have ended. Ctrl-C ends them.")

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
