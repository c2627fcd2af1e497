from hypothesis import given
from hypothesis import strategies as st

from specjax import Engine
from specjax.engine.text import TextBuilder
from tests.support.checkpoints import RECITED

ALPHABET = "ab é🙂"


def decode(tokens):
    return bytes(tokens).decode(errors="replace")


def build(decode, prompt, tokens, stop=()):
    """The final text, after checking that nothing shown on the way is taken back."""
    builder, shown = TextBuilder(decode, prompt, tuple(stop)), []
    for token in tokens:
        if builder.add(token, may_stop=True):
            break
        shown.append(builder.ready)
    text = builder.close()
    assert all(text.startswith(part) for part in shown)
    return text


@given(st.text(ALPHABET), st.text(ALPHABET), st.lists(st.text(ALPHABET, min_size=1, max_size=3)))
def test_text_ends_before_the_first_stop_string_to_be_completed(prompt, answer, stop):
    found = [(answer.index(s) + len(s), answer.index(s)) for s in stop if s in answer]
    expected = answer[: min(found)[1]] if found else answer
    assert build(decode, list(prompt.encode()), answer.encode(), stop) == expected


@given(st.binary(max_size=40))
def test_any_bytes_decode_as_they_would_at_once(data):
    assert build(decode, [97], data) == decode(data)


def test_a_space_that_the_tokenizer_drops_at_the_start_is_kept():
    assert build(lambda tokens: decode(tokens).removeprefix(" "), [97], b" b c") == " b c"


def test_a_stream_never_splits_a_character(reciter):
    pieces = list(Engine(reciter, drafter=None).stream(":", max_new_tokens=len(RECITED.encode())))
    assert [piece.text for piece in pieces if piece.text] == list(RECITED)
    assert [token for piece in pieces for token in piece.token_ids] == list(RECITED.encode())
    assert [piece.result is not None for piece in pieces[-2:]] == [False, True]
