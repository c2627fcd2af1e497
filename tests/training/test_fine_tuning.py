"""Gemma 4's assistant and Nemotron Parse's head. Other tests compare their drafts with PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import Draft, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.hidden_states import Recording
from specjax.drafters import Teacher
from specjax.drafters.mtp import gemma4_assistant
from specjax.models.loading.load import stored_tables
from specjax.training.batches import make_lesson
from specjax.training.corpus import Corpus, Text, state_names
from specjax.training.methods import read_method
from tests.support import gemma4
from tests.support.checkpoints import VOCAB
from tests.support.parse import noise, write_parse
from tests.support.passes import random_text

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("few_programs")]
SHORT = {"sequence_length": 32, "max_new_tokens": 16, "max_num_seqs": 4, "epochs": 3}


def check_guesses_are_drafts(model, method, options, drafter, depth, request):
    """From the target's recorded states, the loss guesses the very chains that an engine drafts."""
    target = Checkpoint(model)
    student = read_method(method, options, target)[1](np.ones(VOCAB), 0)
    learner = student.assemble(jax.device_put({**student.weights, **student.frozen}), np.float32)
    recording = Recording(target, learner.taps(), max_num_seqs=1)
    (recorded,) = recording.run(iter([(0, request)]))
    tokens = np.array(recorded.result.prompt_token_ids + recorded.result.token_ids)
    names = state_names(learner.taps())
    states = dict(zip(names, [recorded.final, *recorded.taps.swapaxes(0, 1)], strict=True))
    lesson = make_lesson([[Text(0, tokens, tokens >= 0, states)]], names, (1, len(tokens)))
    teacher = Teacher(*(jnp.asarray(each.read()) for each in stored_tables(target)), np.ones(VOCAB))
    guesses = np.asarray(jax.jit(lambda *given: learner.loss(*given)[1])(lesson, teacher))[0]

    engine = specjax.Engine(model, drafter=drafter, num_speculative_tokens=depth, max_num_seqs=1)
    result = engine.generate(request, trace=True)
    row = len(result.prompt_token_ids) - 2
    for traced in result.trace[:-1]:
        # A later guess follows the true token, so it is the draft only after accepted ones.
        compared = min(len(traced.path) + 1, depth)
        assert traced.tokens[1 : 1 + compared] == guesses[row, :compared].tolist()
        row += len(traced.new_tokens)
    return result


@pytest.mark.parametrize("offset", [0, 1])
def test_an_assistant_is_fine_tuned(tmp_path, offset):
    kind = gemma4.SPARSE if offset else gemma4.SMALL
    # Under the usual cap of this tiny model, its distribution is too flat to learn from.
    model = gemma4.write_gemma4(tmp_path / "gemma", kind, final_logit_softcapping=30.0)
    original = gemma4.write_assistant(tmp_path / "gemma-assistant", kind, centroids=not offset)
    (original / "generation_config.json").write_text('{"suppress_tokens": [5]}')
    prompts = [random_text(6, seed, vocab=5) for seed in range(40)]
    options = {"position_offset": offset, "draft_steps": 2}
    arguments = {"prompts": prompts, "optimizer": optax.adam(1e-2), **SHORT, "epochs": 6}
    done = specjax.train(
        model, tmp_path / "out", method="assistant", method_options=options, **arguments
    )

    assert done.acceptance_by_depth[0] > 0.2

    before, after = (load_file(each / "model.safetensors") for each in (original, done.folder))
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    assert after.keys() == before.keys()
    assert unchanged - {"masked_embedding.token_ordering"} == {"model.embed_tokens.weight"}
    assert "suppress_tokens" in (done.folder / "generation_config.json").read_text()
    assert not gemma4_assistant.ambiguities(Checkpoint(done.folder), Checkpoint(model), {})
    request = specjax.Request(prompts[1], max_new_tokens=30, ignore_eos=True)
    options["start"] = done.folder
    result = check_guesses_are_drafts(model, "assistant", options, done.folder, 2, request)
    assert result.stats.accepted > 0


def test_the_head_of_parse_is_fine_tuned_on_pages(tmp_path, assessed):
    model, task = write_parse(tmp_path / "parse"), [257, 256, 40]
    prompts = [{"prompt": task, "images": noise(100, 37, seed)} for seed in range(12)]
    arguments = {"prompts": prompts, "optimizer": optax.adam(1e-2), **SHORT, "epochs": 12}
    done = specjax.train(model, tmp_path / "out", method="mtp", **arguments)
    assert done.assessment.default_drafter == "mtp"
    assert not done.assessment.undertrained
    texts = list(Corpus(done.folder / "training/data", Checkpoint(model)).texts(0))
    assert [text.tokens[~text.scored].tolist() for text in texts] == [task] * 12
    request = specjax.Request(task, images=noise(100, 37), max_new_tokens=12, ignore_eos=True)
    check_guesses_are_drafts(model, "mtp", {"start": done.folder}, Draft(done.folder), 1, request)


def test_what_cannot_be_fine_tuned_is_refused(tiny, tmp_path, no_compilation):
    with pytest.raises(SpecjaxError, match="found none"):
        specjax.train(tiny, tmp_path / "out", method="assistant")
    with pytest.raises(SpecjaxError, match="cannot write its own"):
        specjax.train(write_parse(tmp_path / "parse"), tmp_path / "out", method="mtp")
