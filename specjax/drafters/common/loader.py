"""Checks a drafter's checkpoint against its target, and loads it with the tensors they share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.drafters.common.draft_files import Ambiguities, DraftFiles
from specjax.drafters.common.vocabulary import Vocabulary
from specjax.drafters.protocol import Drafter, Facts, LoadInfo, Suspects
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import read_decoder_config
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.latent_attention import read_latent, with_rotary_heads
from specjax.models.layers.rope import (
    borrowed_rope,
    one_rope,
    read_rope,
    stated_rotary_share,
    with_rotary_share,
)
from specjax.models.loading.build import Renamed, build_from_tensors
from specjax.models.loading.load import abstract_model, stored_tables
from specjax.models.loading.precision import Precision
from specjax.models.registry import find_family
from specjax.models.target import Target
from specjax.ops.api import Platform
from specjax.ops.specs import GELU_TANH
from specjax.utils.errors import CheckpointError, OptionError, check_number, is_number, show

_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"
_GELU = "gelu_pytorch_tanh"  # drafters for Gemma copy this activation from their target


def misfit(drafter: HFConfig, target: Checkpoint, reason: str) -> CheckpointError:
    """Returns the error for a drafter that was made for another target."""
    return CheckpointError(
        f"The drafter that {drafter.origin} describes is not for {show(target.name)}: {reason}. "
        "Choose the drafter that was trained for this model, or train one with `specjax train`."
    )


def check_sizes(
    drafter: HFConfig, target: Checkpoint, target_model: Target, width: int, tokens: int
) -> None:
    if width != target_model.hidden_size:
        raise misfit(
            drafter, target, f"it reads states of width {width}, not {target_model.hidden_size}"
        )
    if tokens != target_model.vocab_size:
        raise misfit(
            drafter, target, f"its vocabulary has {tokens} tokens, not {target_model.vocab_size}"
        )


class DraftLoader:
    """Loads one drafter for one target. A subclass defines `layer_config`.

    `rope` overrides the drafter's RoPE: it is "target", or a base without scaling. `rotary_share`
    overrides the config's `partial_rotary_factor`.
    """

    def __init__(
        self, files: DraftFiles, target: Checkpoint, rope: Any = None, rotary_share: Any = None
    ) -> None:
        self.files = files
        self.target = target
        self.target_model, _ = abstract_model(target.config)
        if rotary_share is not None:
            self.rotary_share = check_number("partial_rotary_factor", rotary_share, 0.01, 1)
        else:
            self.rotary_share = self._rotary_shares()[0]
        self.hf_config = self._with_rope(rope)
        self.config = self.layer_config()
        self._check_target()
        self._borrowed = [_EMBEDDING, _HEAD]

    def layer_config(self) -> DecoderConfig:
        """Reads the config of the drafter's decoder layers."""
        raise NotImplementedError

    def read_layer(
        self, default_context: int, default_head_dim: int | None = None
    ) -> DecoderConfig:
        """Reads the config keys that EAGLE and block drafters have in common."""
        activations = "silu", "swish", _GELU
        hf_config = self.hf_config
        if hf_config.get("kv_lora_rank"):
            hf_config = with_rotary_heads(hf_config)
        config = read_decoder_config(
            hf_config, default_context, default_head_dim, activations, self.rotary_share
        )
        if hf_config.get("kv_lora_rank"):
            config = read_latent(hf_config, config, config.norm_epsilon)
        return (
            replace(config, activation=GELU_TANH)
            if self.hf_config.get("hidden_act") == _GELU
            else config
        )

    def _with_rope(self, rope: Any) -> HFConfig:
        overrides = _rope_overrides(rope, self.target.config)
        hf_config = one_rope(self.files.config).with_values(**overrides)
        return with_rotary_share(hf_config, self.rotary_share)

    def _rotary_shares(self) -> tuple[float, ...]:
        """Returns the shares of a head that RoPE may rotate, the likelier first.

        vLLM obeys `partial_rotary_factor`. But speculators copied that key from the target's
        config, and trained the drafter with transformers' Llama or Qwen3 layers, which rotate the
        whole head.
        """
        stated = stated_rotary_share(one_rope(self.files.config))
        if stated == 1:
            return (1.0,)
        return (1.0, stated) if self.files.dialect == "speculators" else (stated, 1.0)

    def ambiguities(self) -> Ambiguities:
        shares = self._rotary_shares()
        return {"partial_rotary_factor": shares} if len(shares) > 1 else {}

    def _check_target(self) -> None:
        width = self.config.hidden_size
        input_width = self.hf_config.integer("target_hidden_size", width)
        check_sizes(
            self.hf_config, self.target, self.target_model, input_width, self.config.vocab_size
        )
        self._check_architecture()
        if width == self.target_model.hidden_size:
            return
        missing = [name for name in (_EMBEDDING, _HEAD) if not self.files.has(name)]
        if missing:
            raise self.misfit(f"it lacks {missing[0]!r}, and the target's is of another width")

    def _check_architecture(self) -> None:
        made_for = self.hf_config.section("speculators_config").section("verifier")
        named = made_for.architecture
        found = self.target.config.architecture
        # speculators 0.3 names Llama whatever the target is, as its converters do when unsure.
        is_placeholder = named == "LlamaForCausalLM" and self.hf_config.get("speculators_version")
        if not named or not found or named == found or is_placeholder:
            return
        if find_family(made_for) is not find_family(self.target.config):
            raise self.misfit(f"it was made for the architecture {show(named)}, not {show(found)}")

    def misfit(self, reason: str) -> CheckpointError:
        return misfit(self.hf_config, self.target, reason)

    @property
    def head_size(self) -> int:
        reduced = self.files.vocabulary
        return self.config.vocab_size if reduced is None else len(reduced)

    def check_taps(self, taps: tuple[int, ...]) -> None:
        if taps and max(taps) > self.target_model.depth:
            raise self.misfit(f"it reads layer {max(taps)} of {self.target_model.depth}")

    def vocabulary(self, build: BuildContext) -> Vocabulary:
        return Vocabulary(
            build,
            self.config.vocab_size,
            self.config.hidden_size,
            own_embedding=self.files.has(_EMBEDDING),
            own_head=self.files.has(_HEAD),
            tokens=self.files.vocabulary,
            scale=self.hf_config.number("logit_scale", 1),
        )

    def load(
        self,
        construct: Callable[[Self, BuildContext], Drafter],
        draft: Checkpoint,
        platform: Platform,
        precision: Precision,
    ) -> Drafter:
        files = self.files
        tensors = dict(files.tensors)
        embedding, head = stored_tables(self.target)
        head_name = files.spell(_HEAD)
        # Most checkpoints store copies of the target's tables, which need not be in memory twice.
        for name, of_target in {files.spell(_EMBEDDING): embedding, head_name: head}.items():
            if name in tensors and tensors[name].same_values(of_target):
                del tensors[name]
        self._borrowed = [name for name in (_EMBEDDING, _HEAD) if files.spell(name) not in tensors]

        # A reduced vocabulary may come with a whole head, or with none. Its rows are then cut out.
        stored_head = tensors.get(head_name, head)
        if files.vocabulary is not None and stored_head.shape[:1] == head.shape[:1]:
            tensors[head_name] = stored_head.rows(files.vocabulary)
        self.files = replace(files, tensors=tensors)
        build = self.with_stored_names(construct)
        return build_from_tensors(build, draft, tensors, platform, precision, target=self.target)

    def with_stored_names(
        self, construct: Callable[[Self, BuildContext], Drafter]
    ) -> Callable[[BuildContext], Drafter]:
        """Wraps `construct`, so that it finds its weights under the checkpoint's own names."""

        def construct_renamed(build: BuildContext) -> Drafter:
            weights = Renamed(build.weights, self.files.spell)
            return construct(self, replace(build, weights=weights))

        return construct_renamed

    def load_info(self, facts: Facts, suspects: Suspects) -> LoadInfo:
        """Adds what every drafter reports to the `facts` and `suspects` of one kind."""
        return LoadInfo.of(facts | self._facts(), suspects | self._other_ropes())

    def _facts(self) -> Facts:
        rope = f"base {self.config.rope.base:g}"
        if self.config.rope.scaling != "default":
            rope += f", {self.config.rope.scaling}"
        if self.rotary_share != 1:
            rope += f", on {self.rotary_share:g} of each head"
        verifier = self.hf_config.section("speculators_config").section("verifier")
        return {
            "dialect": self.files.dialect,
            "made for": str(verifier.get("name_or_path", "not stated")),
            "RoPE": rope,
            "head": f"{self.head_size} tokens",
            "from the target": ", ".join(self._borrowed) or "nothing",
        }

    def _other_ropes(self) -> Suspects:
        """Training scripts tend to use the target's RoPE or a default, whatever the config says."""
        choices = {"the target's RoPE": "target", "plain RoPE, base 10000": 10000}
        context_length = self.target_model.context_length
        suspects: Suspects = {}
        tried = {self.config.rope.frequencies}
        for label, choice in choices.items():
            hf_config = self._with_rope(choice)
            try:
                rope = read_rope(hf_config, self.config.head_dim, context_length, self.rotary_share)
            except CheckpointError:  # the target's scaling is for another head size
                continue
            if rope.frequencies not in tried:
                suspects[label] = {"rope": choice}
            tried.add(rope.frequencies)
        return suspects


def _rope_overrides(rope: Any, target: HFConfig) -> dict[str, Any]:
    """Turns the user's `rope` option into config keys."""
    if rope is None:
        return {}
    if isinstance(rope, str) and rope == "target":
        return borrowed_rope(target)
    if not is_number(rope) or not 1 < rope < 1e30:
        raise OptionError(f"rope must be 'target' or a base above 1, but got {show(rope)}.")
    return {"rope_theta": rope, "rope_scaling": None, "rope_parameters": None}
