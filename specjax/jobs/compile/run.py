"""`specjax.compile`: checks a model for a chip, or suggests layouts for a number of them."""

import os
from typing import Any, overload

from specjax.engine.config import ENGINE_OPTIONS
from specjax.jobs.compile.chips import CHIPS, MAX_CHIPS
from specjax.jobs.compile.compilers import without_hardware
from specjax.jobs.compile.job import CompileJob
from specjax.jobs.compile.layouts import LayoutReport, suggest_layouts
from specjax.jobs.compile.report import CompileReport
from specjax.utils.errors import NoRoomError, OptionError, check_choice, check_integer, check_names
from specjax.utils.files import make_folder

OPTIONS = tuple(name for name in ENGINE_OPTIONS if name not in ("lora", "data_parallel"))
Source = str | os.PathLike[str]


@overload
def compile(
    model: Source, *, platform: str, dump: Source | None = None, chips: None = None, **options: Any
) -> CompileReport: ...


@overload
def compile(model: Source, *, platform: str, chips: int, **options: Any) -> LayoutReport: ...


def compile(
    model: Source,
    *,
    platform: str,
    dump: Source | None = None,
    chips: int | None = None,
    **options: Any,
) -> CompileReport | LayoutReport:
    """Reports whether `model` compiles for a chip and fits in its memory.

    With `chips`, it compiles nothing, and suggests the layouts in which the model fits on so many.
    It takes an `Engine`'s options, and needs no weights or accelerator. See docs/compile.md.
    """
    check_names(options, ("dump", "chips", *OPTIONS), "compile")
    chip = CHIPS[check_choice("platform", platform, CHIPS)]
    if chips is not None:
        if dump is not None:
            raise OptionError("With chips, no program is lowered. Give dump to one of the layouts.")
        with without_hardware():
            return suggest_layouts(
                model, chip, check_integer("chips", chips, 1, MAX_CHIPS), options
            )
    folder = None if dump is None else make_folder("dump", dump)
    with without_hardware():
        try:
            return CompileJob(model, chip, options).run(folder)
        except NoRoomError as error:
            title = f"{os.fspath(model)} on {chip.device_kind}"
            return CompileReport(title, chip.memory, problem=str(error))
