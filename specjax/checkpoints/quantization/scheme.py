"""Reads `quantization_config`, and refuses the formats that have no reader.

Each module's own tensors decide its format, since the lists of exempt modules are often incomplete.
The config gives only what tensors cannot say, such as the size of a block.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import regex

from specjax.checkpoints.hf_config import HFConfig
from specjax.core.quantized import FP8, INT8, QuantSpec
from specjax.utils.errors import CheckpointError, is_integer, show

MXFP4 = QuantSpec("e2m1", group_size=32, scale_type="float8_e8m0fnu")
NVFP4 = QuantSpec("e2m1", group_size=16, scale_type="float8_e4m3fn")
_MXFP8 = QuantSpec("e4m3", group_size=32, scale_type="float8_e8m0fnu")
_BLOCK_FP8 = QuantSpec("e4m3", group_size=128, scale_type="float32")
_WHOLE_ROW = 2**20  # as a group's size
_EXEMPTION_KEYS = "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules"
_PATTERN_SECONDS = 0.1
_COMPRESSED_FORMATS = (
    *("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)
_MODELOPT_ALGORITHMS = {
    "FP8": FP8,
    "W8A16_FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": _BLOCK_FP8,
    "MXFP8": _MXFP8,
    "W8A16": INT8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
}


@dataclass(frozen=True)
class Scheme:
    method: str
    # The first three are for dummy weights alone.
    usual: QuantSpec | None  # the format of most modules
    exempt: tuple[str, ...] = ()  # the patterns of those in floats
    listed: Mapping[str, QuantSpec] = field(default_factory=dict)  # by module, or by its parent
    group_sizes: tuple[int, ...] = ()
    blocks: tuple[tuple[int, int], ...] = ()  # outputs by inputs
    zeros_less_one: bool = False  # as GPTQ's first format stores its zero points

    def usual_spec(self, module: str) -> QuantSpec | None:
        """What the config implies for a layer's projection."""
        parts = module.split(".")
        for end in range(len(parts), 0, -1):
            if spec := self.listed.get(".".join(parts[:end])):
                return spec
        is_exempt = any(_matches(pattern, module) for pattern in self.exempt)
        return None if is_exempt else self.usual


def _text_name(name: str) -> str:
    """The name that a module of a multimodal model has in its text model."""
    return name.replace("language_model.model.", "model.").replace(
        "model.language_model.", "model."
    )


def _matches(pattern: str, module: str) -> bool:
    """Tools write regular expressions, wildcards, a module's parent or the end of its name."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{module}.", f"*.{_text_name(pattern)}.*")
    try:
        return bool(regex.match(pattern.removeprefix("re:"), module, timeout=_PATTERN_SECONDS))
    except (regex.error, TimeoutError) as error:
        raise CheckpointError(
            f"The pattern {show(pattern)} in quantization_config is invalid or too slow."
        ) from error


def read_scheme(config: HFConfig) -> Scheme | None:
    """None if the config says that the weights are floats."""
    section = config.section("quantization_config")
    if config.get("quantization") and not section.get("quant_method"):
        config.refuse("quantization", "absent, since MLX's and Mistral's formats are not read")
    if not section.values:
        return None
    # Early exports of ModelOpt name only their algorithm.
    method = str(section.get("quant_method", section.get("quant_algo") and "modelopt")).lower()
    if method not in _READERS:
        raise CheckpointError(
            f"The quantisation {show(section.get('quant_method'))} of {config.origin} is not "
            f"supported. The supported ones are {', '.join(_READERS)}. Or give the original "
            "model, with quantize='int4', 'int8' or 'fp8'."
        )
    scheme = _READERS[method](section)
    lists = [section.get(key) for key in _EXEMPTION_KEYS if isinstance(section.get(key), list)]
    exempt = [str(pattern) for patterns in lists for pattern in patterns]
    return replace(scheme, exempt=(*scheme.exempt, *exempt))


def _read_block(section: HFConfig, key: str) -> tuple[int, int]:
    sizes = section.listed(key, "two sizes", lambda size: is_integer(size) and 0 < size <= 2**20)
    if len(sizes) != 2:
        section.refuse(key, "a list of two sizes")
    return sizes[0], sizes[1]


def _read_bits(section: HFConfig, key: str, widths: tuple[int, ...] = (4, 8)) -> int:
    if section.get(key) not in widths:
        section.refuse(key, " or ".join(map(str, widths)))
    return section.get(key)


def _read_group_size(section: HFConfig, key: str) -> int:
    size = section.integer(key, -1, low=-1, high=_WHOLE_ROW)
    return size if size > 0 else _WHOLE_ROW


def _fp8(section: HFConfig) -> Scheme:
    section.choice("expert_dtype", ("fp8",), "fp8")
    section.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    if not section.get("weight_block_size"):
        return Scheme("fp8", FP8)
    block = _read_block(section, "weight_block_size")
    return Scheme("fp8", replace(_BLOCK_FP8, group_size=block[1]), blocks=(block,))


def _mxfp4(section: HFConfig) -> Scheme:
    return Scheme("mxfp4", MXFP4, exempt=("self_attn",))


def _gptq(section: HFConfig) -> Scheme:
    key = "checkpoint_format" if section.get("checkpoint_format") else "format"
    version = section.choice(key, ("gptq", "gptq_v2"), "gptq")
    if section.flag("is_marlin_format"):
        section.refuse("is_marlin_format", "false, since Marlin's layout is not read")
    bits = _read_bits(section, "bits")
    sizes = [_read_group_size(section, "group_size")]
    overrides = section.section("dynamic")
    for pattern in overrides.values:
        own = overrides.section(pattern)
        if own.get("bits"):
            _read_bits(own, "bits")
        sizes.append(_read_group_size(own, "group_size"))
    usual = QuantSpec("int4" if bits == 4 else "int8", sizes[0], "float16", has_zeros=True)
    return Scheme("gptq", usual, group_sizes=tuple(sizes), zeros_less_one=version == "gptq")


def _awq(section: HFConfig) -> Scheme:
    if str(section.get("version") or section.get("format") or "gemm").lower() != "gemm":
        section.refuse("version" if section.get("version") else "format", "'gemm'")
    if not section.flag("zero_point", True):
        section.refuse("zero_point", "true")
    _read_bits(section, "w_bit" if section.get("w_bit") else "bits", widths=(4,))
    size = _read_group_size(
        section, "q_group_size" if section.get("q_group_size") else "group_size"
    )
    return Scheme("awq", QuantSpec("int4", size, "float16", has_zeros=True), group_sizes=(size,))


def _compressed_tensors(section: HFConfig) -> Scheme:
    section.choice("format", _COMPRESSED_FORMATS, "dense")
    if section.get("transform_config"):
        section.refuse("transform_config", "empty, since no rotation is applied at run time")
    section.section("sparsity_config").choice("format", ("dense",), "dense")
    groups = section.section("config_groups")
    specs = []
    blocks = []
    for name in groups.values:
        group = groups.section(name)
        group.choice("format", _COMPRESSED_FORMATS, "dense")
        weights = group.section("weights")
        if not weights.values:
            continue
        if weights.get("strategy") == "block":
            blocks.append(_read_block(weights, "block_structure"))
        specs.append(_compressed_spec(weights))
    sizes = tuple(spec.group_size for spec in specs if spec.group_size)
    usual = specs[0] if specs else None
    return Scheme("compressed-tensors", usual, group_sizes=sizes, blocks=tuple(blocks))


def _compressed_spec(weights: HFConfig) -> QuantSpec:
    bits = _read_bits(weights, "num_bits")
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    strategies = "tensor", "channel", "group", "tensor_group", "block"
    size = _read_group_size(weights, "group_size")
    if weights.choice("strategy", strategies, "tensor") == "block":
        size = _read_block(weights, "block_structure")[1]
    has_zeros = not weights.flag("symmetric", True)
    if is_float and bits == 4:
        return NVFP4 if size == NVFP4.group_size else MXFP4
    if bits == 4:
        return QuantSpec("int4", size, "bfloat16", has_zeros)
    spec = FP8 if is_float else INT8
    if size == _WHOLE_ROW and not has_zeros:
        return spec
    return QuantSpec(spec.codes, size, "bfloat16", has_zeros)


def _modelopt(section: HFConfig) -> Scheme:
    if section.get("weight_scale_encoding"):
        section.refuse("weight_scale_encoding", "absent")

    def read_spec(place: HFConfig) -> QuantSpec:
        return _MODELOPT_ALGORITHMS[place.choice("quant_algo", tuple(_MODELOPT_ALGORITHMS))]

    layers = section.section("quantized_layers")
    listed = {_text_name(name): read_spec(layers.section(name)) for name in layers.values}
    has_usual = section.get("quant_algo") not in (None, "MIXED_PRECISION")
    usual = read_spec(section) if has_usual else None
    return Scheme("modelopt", usual, (), listed, (_MXFP8.group_size,), blocks=((128, 128),))


_READERS: dict[str, Callable[[HFConfig], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}
