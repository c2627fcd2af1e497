"""A random Nemotron Parse in the published layout, and the same from PyTorch's parts."""

import math

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from tests.support.checkpoints import EOS, VOCAB, edit_json, prefixed, write_random

WIDTH, TOWER, FIELD, HEIGHT, ACROSS = 48, 64, 11, 208, 256
RADIO = "encoder.model_encoder.radio_model."
SUMMARISED = [0, 2]


def _biased(**sizes):
    weights = {f"{name}.weight": shape for name, shape in sizes.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in sizes.items()}


def write_parse(folder, head=True, **decoder_changes):
    tower = {
        "embedder.weight": (TOWER, 768),
        "pos_embed": (1, FIELD**2, TOWER),
        "cls_token.token": (5, TOWER),
    }
    tower = prefixed("patch_generator.", tower)
    square, keys = (WIDTH, WIDTH), (WIDTH // 2, WIDTH)
    decoder = _biased(layernorm_embedding=(WIDTH,), layer_norm=(WIDTH,)) | {
        "embed_tokens.weight": (VOCAB, WIDTH)
    }
    for n in range(2):
        block = _biased(norm1=(TOWER,), norm2=(TOWER,))
        block |= prefixed("attn.", _biased(qkv=(3 * TOWER, TOWER), proj=(TOWER, TOWER)))
        block |= prefixed("mlp.", _biased(fc1=(70, TOWER), fc2=(TOWER, 70)))
        tower |= prefixed(f"blocks.{n}.", block)
        layer = _biased(
            self_attn_layer_norm=(WIDTH,),
            final_layer_norm=(WIDTH,),
            fc1=(90, WIDTH),
            fc2=(WIDTH, 90),
        )
        layer |= prefixed(
            "self_attn.", _biased(q_proj=square, k_proj=keys, v_proj=keys, out_proj=square)
        )
        decoder |= prefixed(f"layers.{n}.", layer)
    decoder |= _biased(**{"extra_proj.0": square, "extra_heads.0": square}) if head else {}
    neck = _biased(conv1=(WIDTH, TOWER, 1), sum_proj=(WIDTH, 2 * TOWER)) | {
        "conv2.weight": (*square, 1, 4)
    }
    neck |= _biased(**{f"layer_norm{n}": (WIDTH,) for n in (1, 2, 3)})
    shapes = (
        prefixed(f"{RADIO}model.", tower)
        | prefixed("encoder.", neck)
        | prefixed("decoder.", decoder)
    )
    shapes[f"{RADIO}input_conditioner.norm_mean"] = 3, 1, 1

    def finish(tensors):
        tensors[f"{RADIO}summary_idxs"] = np.array(SUMMARISED)
        tensors[f"{RADIO}model.patch_generator.pos_embed"] *= 8
        for name, values in tensors.items():
            values -= "norm" in name and name.endswith("bias")

    settings = {
        "d_model": WIDTH,
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
        "decoder_ffn_dim": 90,
    }
    settings |= {"self_attention_kv_heads": 2, "vocab_size": VOCAB, "scale_embedding": True}
    config = {
        "architectures": ["RadioMBartPrefixForCausalLM"],
        "model_type": "nemotron_parse",
        "image_size": [HEIGHT, ACROSS],
        "vision_spatial_dim": TOWER,
        "vision_summary_dim": 2 * TOWER,
        "num_extra_heads": 1,
        "max_sequence_length": 400,
        "pad_token_id": 1,
        "eos_token_id": EOS,
        "encoder": {"patch_size": 16, "args": {"model": "vit_so400m_patch16_224"}},
        "decoder": settings | {"causal_vision_prefix": True} | decoder_changes,
    }
    write_random(folder, config, shapes, finish)
    edit_json(folder / "generation_config.json", repetition_penalty=1.1)
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


class TorchParse:
    """RADIO's encoder and mBART's layers are transformers', and the rest is PyTorch's."""

    def __init__(self, folder):
        import torch
        from transformers import MBartConfig, RadioConfig, RadioModel
        from transformers.models.mbart.modeling_mbart import MBartDecoderLayer

        self.tensors = {
            n: torch.tensor(t) for n, t in load_file(folder / "model.safetensors").items()
        }
        sizes = {"hidden_size": TOWER, "num_hidden_layers": 2, "num_attention_heads": 16}
        self.encoder = RadioModel(RadioConfig(**sizes, mlp_ratio=70 / TOWER)).encoder.eval()
        self.encoder.load_state_dict(self._radio_state(self.encoder.state_dict()))
        config = MBartConfig(
            d_model=WIDTH,
            decoder_attention_heads=4,
            decoder_ffn_dim=90,
            attn_implementation="eager",
        )
        self.layers = [MBartDecoderLayer(config, n).eval() for n in range(2)]
        for n, layer in enumerate(self.layers):
            own = self._under(f"decoder.layers.{n}.")
            for name in [name for name in own if "k_proj" in name or "v_proj" in name]:
                own[name] = (
                    own[name].unflatten(0, (2, -1)).repeat_interleave(2, dim=0).flatten(0, 1)
                )
            missing = layer.load_state_dict(own, strict=False).missing_keys
            assert all(name.startswith("encoder_attn") for name in missing)

    def _under(self, prefix):
        return {n.removeprefix(prefix): t for n, t in self.tensors.items() if n.startswith(prefix)}

    def _radio_state(self, blank):
        state = {name: ones for name, ones in blank.items() if "layer_scale" in name}
        for name, tensor in self._under(f"{RADIO}model.blocks.").items():
            name = "layer." + name.replace("attn.proj", "attention.o_proj")
            parts = zip("qkv", tensor.chunk(3), strict=True) if "qkv" in name else [("", tensor)]
            state |= {name.replace("attn.qkv", f"attention.{n}_proj"): part for n, part in parts}
        return state

    def _affine(self, name):
        return self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]

    def _norm(self, x, name, epsilon):
        from torch.nn import functional

        return functional.layer_norm(x, x.shape[-1:], *self._affine(name), epsilon)

    def _positions(self, height, width, lines, columns):
        import torch
        from torch.nn import functional

        field = self.tensors[f"{RADIO}model.patch_generator.pos_embed"]
        field, size = (
            field.reshape(1, FIELD, FIELD, -1).permute(0, 3, 1, 2),
            (math.ceil(height / 16), math.ceil(width / 16)),
        )
        if 1 in size:
            field = functional.adaptive_avg_pool2d(field, size)
        else:
            field = functional.interpolate(field, size, mode="bilinear", antialias=True)

        def middles(count, length):
            starts = 16 * torch.arange(count)
            return (starts + (length - starts).clamp(0, 16) / 2).clamp(max=length) * 2 / length - 1

        grid = torch.stack(
            torch.meshgrid(middles(columns, width), middles(lines, height), indexing="xy"), -1
        )
        sampled = functional.grid_sample(
            field, grid[None], padding_mode="border", align_corners=False
        )
        return sampled.flatten(2).transpose(1, 2)

    def see(self, image):
        import torch
        from torch.nn import functional

        (width, height), aspect = image.size, image.width / image.height
        width, height = (int(HEIGHT * aspect), HEIGHT) if height > HEIGHT else (width, height)
        width, height = (ACROSS, int(ACROSS / aspect)) if width > ACROSS else (width, height)
        page = Image.new("RGB", (math.ceil(width / 64) * 64, math.ceil(height / 16) * 16), "white")
        page.paste(image.resize((width, height), Image.Resampling.BILINEAR))
        mean, deviation = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
        pixels = (
            torch.tensor((np.asarray(page) / 255 - mean) / deviation).float().permute(2, 0, 1)[None]
        )

        stem, grid = (
            self._under(f"{RADIO}model.patch_generator."),
            (page.height // 16, page.width // 16),
        )
        x = functional.unfold(pixels, 16, stride=16).transpose(1, 2) @ stem["embedder.weight"].T
        x = torch.cat([stem["cls_token.token"][None], x + self._positions(height, width, *grid)], 1)
        x = self.encoder(x).last_hidden_state
        summary = functional.linear(
            x[:, SUMMARISED].flatten(1)[None], *self._affine("encoder.sum_proj")
        )
        x = functional.conv1d(x[:, 5:].transpose(1, 2), *self._affine("encoder.conv1")).transpose(
            1, 2
        )
        x = self._norm(x, "encoder.layer_norm1", 1e-6).transpose(1, 2).unflatten(2, grid)
        x = (
            functional.conv2d(x, self.tensors["encoder.conv2.weight"], stride=(1, 4))
            .flatten(2)
            .transpose(1, 2)
        )
        return torch.cat(
            [
                self._norm(x, "encoder.layer_norm2", 1e-6),
                self._norm(summary, "encoder.layer_norm3", 1e-6),
            ],
            1,
        )

    def logits(self, image, text):
        """The target's after each token of the text, and the head's after each but the first."""
        import torch
        from torch.nn import functional

        table = self.tensors["decoder.embed_tokens.weight"]
        with torch.no_grad():
            embedded = table[torch.tensor([text])] * WIDTH**0.5
            x = self._norm(
                torch.cat([self.see(image), embedded], 1), "decoder.layernorm_embedding", 1e-5
            )
            for layer in self.layers:
                x = layer(x, torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf).triu(1))
            final = self._norm(x, "decoder.layer_norm", 1e-5)[0, -len(text) :]
            drafted = final[:-1] + functional.linear(
                embedded[0, 1:], *self._affine("decoder.extra_proj.0")
            )
            drafted = functional.linear(drafted, *self._affine("decoder.extra_heads.0"))
        return (final @ table.T).numpy(), (drafted @ table.T).numpy()
