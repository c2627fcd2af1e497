import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from specjax import Engine
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.engine.inputs.options import Options
from specjax.engine.inputs.sampling_params import SamplingParams
from specjax.engine.outputs.detokenizer import IncrementalDetokenizer
from specjax.engine.outputs.request_state import RequestState, SequenceOutput
from tests.support.checkpoints import RECITED, write_reciter
from tests.support.tokenizers import KINDS, both_tokenizers, write_sentencepiece

ALPHABET = "ab é🙂"
WORDS = st.lists(st.sampled_from([" the", "Yes", " Yes", " ", "é", "</s>", "<User>", "a"]))


@pytest.fixture(scope="module")
def bytewise(tiny):
    return Checkpoint(tiny).tokenizer


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    return both_tokenizers(tmp_path_factory.mktemp("tokenizer"), request.param)


def build(tokenizer, prompt, tokens, starts_text=False, **options):
    """The text and how many tokens it took. Nothing that was shown on the way is taken back."""
    builder, shown = IncrementalDetokenizer(tokenizer, prompt, Options(**options), starts_text), []
    for token in tokens:
        if builder.add(token, may_stop=True):
            break
        shown.append(builder.take_ready_text()[0])
    text = builder.close()
    assert "".join(shown) + builder.take_ready_text()[0] == text
    shares = builder.token_shares(0, builder.num_taken_tokens)
    assert b"".join(shares).decode(errors="replace") == text
    return text, len(shares)


@given(st.text(ALPHABET), st.lists(st.text(ALPHABET, min_size=1, max_size=3)))
def test_text_ends_before_the_first_stop_string_to_be_completed(bytewise, answer, stop):
    found = [(answer.index(s) + len(s), answer.index(s)) for s in stop if s in answer]
    expected = answer[: min(found)[1]] if found else answer
    assert build(bytewise, b"x", answer.encode(), stop=stop)[0] == expected


@given(
    st.text(ALPHABET),
    st.lists(st.text(ALPHABET, min_size=2, max_size=3), max_size=2),
    st.integers(2, 4),
)
def test_rounds_of_several_tokens_give_the_same_text_and_mark_their_drafts(
    bytewise, answer, stop, size
):
    data = list(answer.encode())
    params = SamplingParams(stop=tuple(stop))
    request = RequestState([120], params, 0, 999, IncrementalDetokenizer(bytewise, [120], params))
    pieces = []
    for start in range(0, len(data), size):
        if request.result is None:
            request.advance(SequenceOutput(data[start : start + size], size - 1, []), 0)
            pieces.append(request.take_piece())
    if request.result is None:
        request.finish("abort")
        pieces.append(request.take_piece())

    text, count = build(bytewise, b"x", data, stop=stop)
    assert ("".join(piece.text for piece in pieces), len(request.tokens)) == (text, count)
    marks = [any(a <= i < b for a, b in p.drafted) for p in pieces for i in range(len(p.text))]
    ends = [len(text[: index + 1].encode()) for index in range(len(text))]
    assert marks == [end % size != 0 and end != len(data) for end in ends]


@given(st.binary(max_size=40))
def test_any_bytes_decode_as_they_would_at_once(bytewise, data):
    assert build(bytewise, [97], data)[0] == data.decode(errors="replace")


@given(WORDS, st.booleans())
def test_a_chats_answer_starts_a_text_and_any_other_goes_on_with_one(pair, words, skip):
    ours, theirs = pair
    prompt = theirs.encode("a", add_special_tokens=False)
    answer = theirs.encode("".join(words) + "a🦊", add_special_tokens=False)
    alone, joined = (
        theirs.decode(ids, skip_special_tokens=skip) for ids in (answer, prompt + answer)
    )
    assert build(ours, prompt, answer, starts_text=True, skip_special_tokens=skip)[0] == alone
    assert "a" + build(ours, prompt, answer, skip_special_tokens=skip)[0] == joined


@pytest.mark.torch
@given(WORDS, st.sampled_from(["</s>", "s>a", "Yes</", "s Y", "sY", "aé", "é</s>a", "<User>"]))
def test_stop_strings_match_as_in_transformers(pair, words, stop):
    import torch
    from transformers import StopStringCriteria

    ours, theirs = pair
    prompt = theirs.encode("the a", add_special_tokens=False)
    answer = theirs.encode("the a</s>" + "".join(words), add_special_tokens=False)[
        len(prompt) + 1 :
    ]
    criteria = StopStringCriteria(theirs, [stop])
    counts = range(1, len(answer) + 1)
    stops = (n for n in counts if criteria(torch.tensor([prompt + answer[:n]]), None))
    assert build(ours, prompt, answer, stop=[stop])[1] == next(stops, len(answer))


def test_a_checkpoint_with_only_a_sentencepiece_model(tmp_path):
    (tmp_path / "own").mkdir()
    _, theirs = both_tokenizers(tmp_path / "own", "sentencepiece")
    said = theirs.convert_tokens_to_ids(["<User>", "▁Yes", "▁the", "</s>"])
    write_sentencepiece(write_reciter(tmp_path, said, vocab_size=len(theirs), eos_token_id=2))
    engine = Engine(tmp_path, drafter=None, max_num_seqs=1)
    assert engine.generate("Hello", chat=True).text == "Yes the"
    assert engine.generate("Hello<User>").text == " Yes the"
    own = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    text = "Hello there, the 🦊 is in."
    assert engine.generate(text, max_new_tokens=1).prompt_token_ids == own.encode(
        text, add_bos=True
    )


def test_a_stream_never_splits_a_character(reciter):
    pieces = list(Engine(reciter, drafter=None).stream(":", max_new_tokens=len(RECITED.encode())))
    assert [piece.text for piece in pieces if piece.text] == list(RECITED)
    assert [token for piece in pieces for token in piece.token_ids] == list(RECITED.encode())
    assert [piece.result is not None for piece in pieces[-2:]] == [False, True]
