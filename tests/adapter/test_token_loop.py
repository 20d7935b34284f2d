"""`generate` launches each step before it has the last token, and nobody can tell."""

import pytest
import torch
from transformers import DynamicCache, StoppingCriteria, TextIteratorStreamer

import graphsplit
from graphsplit.transformers import static_buffers, step_inputs
from graphsplit.transformers.patched_decoder import DecoderGuard
from qwen4exp.bench.peer import cache_keyword
from tests.adapter.models import assert_close, check_generate, make, prompts, tensors_in
from tests.support import counting


class Witness(StoppingCriteria):
    """A streamer, a stopping criterion and a logits processor that notes all that it sees."""

    def __init__(self, cache=None):
        self.seen, self._cache = [], cache

    def _note(self, what, *values):
        self.seen.append((what, *values, self._cache and int(self._cache.get_seq_length())))

    def put(self, tokens):
        self._note("put", tokens.tolist(), tokens.device, tokens.is_pinned())

    def end(self):
        self._note("end")

    def __call__(self, ids, scores):
        self._note("stop?", ids.tolist(), scores and len(scores))
        return ids[:, -1] < 0

    def process(self, ids, scores):
        self._note("process", ids.tolist(), scores.argmax(-1).tolist())
        return scores


@pytest.mark.parametrize(
    ("name", "streams", "passes_cache", "do_sample", "surplus"),
    [
        ("Gemma3", True, False, True, 1),
        ("Gemma3", False, True, False, 1),
        ("Gemma3", True, True, False, 0),  # The streamer could change the cache.
        ("Qwen3.5", True, False, False, 1),
        ("Qwen3.5", False, True, True, 0),  # The user's recurrent state could not be put back.
    ],
)
def test_nothing_sees_a_surplus_step(breakable, name, streams, passes_cache, do_sample, surplus):
    model = make(name, breakable.device)
    inputs = prompts(model, 7, 3) | {"do_sample": do_sample}
    inputs |= {"eos_token_id": [*range(90)], "min_new_tokens": 4, "max_new_tokens": 40}
    results, fast = [], breakable.compile(model)
    for each in (model, fast, fast):
        torch.manual_seed(1)
        witness = Witness(cache := DynamicCache(config=model.config) if passes_cache else None)
        given = {"stopping_criteria": [witness], "logits_processor": [witness.process]}
        given |= {cache_keyword(model): cache, "streamer": witness if streams else None}
        with counting() as grown:
            ids = each.generate(**inputs, **given)
        draw = torch.rand(1, device=model.device).item()
        results.append(((ids.tolist(), witness.seen, draw), cache and tensors_in(cache)))
    assert results[0][0] == results[1][0] == results[2][0]
    assert_close(results[2][1], results[0][1])
    assert grown.calls == ids.shape[1] - 7 + surplus


def test_no_step_is_launched_past_the_length_or_the_positions(breakable):
    model = make("GPT-2", breakable.device, max_position_embeddings=12)
    fast, inputs = breakable.compile(model), prompts(model, 7)
    assert check_generate(model, fast, inputs, tokens=6).calls == 6
    at_13 = lambda ids, scores: ids.new_full((1,), ids.shape[1]) == 13  # noqa: E731
    assert check_generate(model, fast, inputs, tokens=30, stopping_criteria=[at_13]).calls == 6


@pytest.mark.parametrize("length", [7, 10])
def test_a_hook_on_the_head_sees_each_step_once(breakable, length):
    model, calls = make("Llama", breakable.device), []
    fast, inputs = breakable.compile(model), prompts(model, 7)
    ends = {"eos_token_id": [*range(90)], "min_new_tokens": 5}

    def add_hook(ids, scores):
        if ids.shape[1] == length:
            model.lm_head.register_forward_hook(lambda *_: calls.append(1))
        return scores

    ids = fast.generate(**inputs, **ends, max_new_tokens=20, logits_processor=[add_hook])
    assert len(calls) == ids.shape[1] - length - 1


@pytest.fixture
def guard_checks(monkeypatch):
    checks, check = [], DecoderGuard.refuse_hooks
    monkeypatch.setattr(DecoderGuard, "refuse_hooks", lambda self: checks.append(1) or check(self))
    return checks


@pytest.mark.parametrize(("name", "lengths"), [("GPT-2", (7,)), ("Gemma3", (7, 3))])
def test_guards_are_skipped_only_while_no_code_of_the_users_runs(
    machine, guard_checks, name, lengths
):
    model = make(name, machine.device)
    fast, inputs = graphsplit.wrap(model, **machine.options), prompts(model, *lengths)
    check_generate(model, fast, inputs)
    for settings, wanted in [({}, 2), ({"stopping_criteria": [Witness()]}, 8)]:
        guard_checks.clear()
        assert check_generate(model, fast, inputs, **settings).calls == 8
        assert len(guard_checks) == wanted


def test_a_change_that_a_callback_makes_holds_from_the_next_step(wrapped):
    model = make("Llama", wrapped.device)
    fast, attention = wrapped.compile(model), model.model.layers[0].self_attn
    weights = attention.o_proj.weight, torch.nn.Parameter(attention.o_proj.weight * -1)

    def swap(ids, scores):
        attention.o_proj.weight = weights[12 <= ids.shape[1] < 19]
        return ids[:, -1] < 0

    check_generate(model, fast, prompts(model, 7), tokens=12, stopping_criteria=[swap])


def test_a_streamer_that_changes_the_cache(breakable):
    model = make("Llama", breakable.device)
    inputs, texts = prompts(model, 7), []
    for each in (model, breakable.compile(model)):
        cache = DynamicCache(config=model.config)

        class Forgetting(Witness):
            def put(self, tokens, cache=cache):
                if cache.get_seq_length() == 11:
                    cache.layers[0].values.neg_()

        given = {cache_keyword(model): cache, "streamer": Forgetting(), "max_new_tokens": 12}
        texts.append(each.generate(**inputs, **given).tolist())
    assert texts[0] == texts[1] != model.generate(**inputs, max_new_tokens=12).tolist()


def test_recordings_that_are_dropped_meanwhile_are_not_replayed(wrapped):
    model = make("Llama", wrapped.device)
    fast, inputs = wrapped.compile(model), prompts(model, 7)
    for _ in range(2):
        check_generate(model, fast, inputs)

    class Tokenizer:
        def decode(self, ids):
            if len(ids) == 12:
                graphsplit.drop_recordings()
            return ""

    streamer = TextIteratorStreamer(Tokenizer())
    assert check_generate(model, fast, inputs, tokens=12, streamer=streamer).recordings


@pytest.mark.parametrize("do_sample", [False, True])
def test_rows_that_end_at_different_times_are_padded(wrapped, do_sample):
    """With no criterion of the user's, the ends are found on the host."""
    model = make("Mistral", wrapped.device)
    fast, inputs = wrapped.compile(model), prompts(model, 7, 3, 5, 6) | {"do_sample": do_sample}
    for ends in ([*range(80, 97)], [*range(3, 30)], 96):
        check_generate(model, fast, inputs, tokens=14, eos_token_id=ends, pad_token_id=2)


def test_a_text_that_outgrows_its_buffers_and_its_mask(machine, monkeypatch):
    monkeypatch.setattr(step_inputs, "_SPARE_COLUMNS", 5)
    for name in ("SLOT_MULTIPLE", "_LEAST_TOKENS"):
        monkeypatch.setattr(static_buffers, name, 8)
    model = make("Gemma3", machine.device)
    fast = graphsplit.wrap(model, **machine.options)
    for lengths in [(7, 2), (3, 6)]:
        check_generate(model, fast, prompts(model, *lengths), tokens=40)


def test_greedy_search_in_a_large_vocabulary_whose_logits_are_all_negative(breakable):
    model = make("Llama", breakable.device, vocab_size=40_001)
    model.lm_head.bias = torch.nn.Parameter(torch.full((40_001,), -99.0, device=model.device))
    inputs = prompts(model, 7, 3) | {"max_new_tokens": 6}
    assert breakable.compile(model).generate(**inputs).equal(model.generate(**inputs))
