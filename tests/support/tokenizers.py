"""Small tokenizers of each kind that checkpoints have."""

import io

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from specjax.checkpoints.tokenizer import load_tokenizer
from tests.support.checkpoints import edit_json

CORPUS = ["Hello there, the tide is in.", "A <b> or a | bar: é </s> <|end|>", "yes no Yes No"] * 9
CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<User>{% endif %}"
)
KINDS = ("byte-level", "sentencepiece", "unigram")


def write_sentencepiece(folder, size=330):
    """As Llama 2 has it, with byte fallback, and without a tokenizer.json."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.replace("é", "") for text in CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": CHAT}
    added = {str(size): {"content": "<User>", "special": False, "normalized": True}}
    edit_json(folder / "tokenizer_config.json", **settings, added_tokens_decoder=added)


def _write_trained(folder, kind):
    special = ["<unk>", "<s>", "</s>"]
    if kind == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            special_tokens=special, initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator([*CORPUS, "🦊 🦊🦊"], trainer)
    else:
        letters = [chr(code) for code in range(33, 127)]
        pieces = [(piece, -5.0) for piece in ["▁", "▁the", "▁Yes", "Yes", "é", *letters]]
        tokenizer = Tokenizer(models.Unigram([(each, 0.0) for each in special] + pieces, 0))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken("<User>", normalized=True)])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", **names)


def both_tokenizers(folder, kind):
    """Ours, and that of transformers."""
    from transformers import AutoTokenizer

    if kind == "sentencepiece":
        write_sentencepiece(folder)
    else:
        _write_trained(folder, kind)
    return load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
