"""Builds the CPU kernels. Without a working compiler the package installs without them."""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("specjax/ops/cpu/native")


def ffi_headers() -> list[str]:
    jaxlib = importlib.util.find_spec("jaxlib")
    return [str(Path(jaxlib.origin).parent / "include")] if jaxlib and jaxlib.origin else []


class ParallelBuild(build_ext):
    """Compiles the instruction sets side by side."""

    def build_extension(self, ext: Extension) -> None:
        compile_all = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_all([source], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extension(ext)


setup(
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=[
        Extension(
            # Outside the package, so that a checkout that shadows the package still finds it.
            "_specjax_cpu",
            sources=sorted(map(str, NATIVE.glob("*.cc"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            extra_compile_args=[
                *("-std=c++17", "-O3", "-g0", "-pthread", "-fvisibility=hidden"),
                *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
                *(f"-isystem{folder}" for folder in ffi_headers()),
            ],
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,
        )
    ],
)
