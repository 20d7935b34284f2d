"""The ways of calling `generate` and `forward`, with each kind of cache."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from transformers import DynamicCache, StaticCache

import graphsplit
from graphsplit.runtime.devices import cuda, simulated
from graphsplit.testing import assert_steady
from graphsplit.transformers import static_buffers
from qwen4exp.bench.peer import cache_keyword
from tests.adapter.models import (
    WHOLE,
    assert_close,
    cache_of,
    check_generate,
    make,
    prompts,
    tensors_in,
)
from tests.support import counting


@pytest.fixture
def buffers(monkeypatch):
    """A function that gives the bytes of all static buffers that are alive."""
    made, view = weakref.WeakSet(), static_buffers.StaticBuffers._view

    def noting(*args, **kwargs):
        made.add((result := view(*args, **kwargs)).untyped_storage())
        return result

    monkeypatch.setattr(static_buffers.StaticBuffers, "_view", noting)
    return lambda: sum(each.nbytes() for each in made)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 20, "temperature": 0.8, "num_return_sequences": 2},
        {"do_sample": True, "num_beams": 3},
        {"repetition_penalty": 1.3, "eos_token_id": list(range(3, 20))},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"prefill_chunk_size": 3},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_settings(wrapped, settings):
    model = make("Gemma3", wrapped.device)
    fast, inputs = wrapped.compile(model), prompts(model, 7, 4)
    grown = [check_generate(model, fast, inputs, **settings) for _ in range(3)][-1]
    assert grown.replays == grown.calls > 0


def test_a_decode_step_is_one_graph(wrapped, monkeypatch):
    capture = cuda.CudaCapture if wrapped.device == "cuda" else simulated.SimulatedCapture
    end, launches = capture.end, []

    def counted_end(self):
        replay = end(self)
        return replay and (lambda: launches.append(replay()))

    monkeypatch.setattr(capture, "end", counted_end)
    for name, cuts in [("Mixtral", 2), ("Qwen3.5", 3), ("T5", 4), ("LFM2", 2)]:
        model = make(name, wrapped.device)
        fast, inputs = wrapped.compile(model), prompts(model, 6, 4, 5)
        for _ in range(4):
            launches.clear()
            # A static cache that is not returned makes no difference.
            fast.generate(**inputs, max_new_tokens=10, cache_implementation="static")
        assert len(launches) == (cuts + 1) + 9


def test_new_lengths_and_batch_sizes_compile_nothing(shipped):
    model = make("Llama", shipped.device)
    fast = shipped.compile(model)
    for length in (20, 9):
        check_generate(model, fast, prompts(model, length))
    with counting() as grown:
        for lengths in [(33,), (1,), (5, 9), (70, 3, 12), (40,), (6, 2)]:
            check_generate(model, fast, prompts(model, *lengths), tokens=20)
    assert (grown.compiles, grown.cache_hits, grown.fallbacks) == (0, 0, 0)
    assert grown.replays >= 0.9 * grown.calls


@pytest.mark.parametrize("name", ["Gemma3", "Qwen3.5", "T5"])
def test_static_buffers_grow_and_windows_slide(breakable, monkeypatch, name):
    monkeypatch.setattr(static_buffers, "SLOT_MULTIPLE", 4)
    monkeypatch.setattr(static_buffers, "_LEAST_TOKENS", 8)
    model = make(name, breakable.device)
    fast = breakable.compile(model)
    for lengths in [(3, 2), (9,), (2, 5, 3)]:
        check_generate(model, fast, prompts(model, *lengths), tokens=20)


def test_memory_follows_the_length_reached(wrapped, buffers):
    model = make("Llama", wrapped.device, max_position_embeddings=10**6)
    fast, inputs = wrapped.compile(model), prompts(model, 5)
    fast.generate(**inputs, max_new_tokens=4)
    short = buffers()
    stop = [lambda ids, scores, **_: torch.full((1,), ids.shape[1] > 9, device=ids.device)]
    assert fast.generate(**inputs, max_new_tokens=900_000, stopping_criteria=stop).shape == (1, 10)
    assert buffers() == short
    fast.generate(**prompts(model, 1100), max_new_tokens=3)
    # A simulated graph keeps its metadata, and with that the storage that has been outgrown.
    assert buffers() == pytest.approx((2 if wrapped.device == "cuda" else 3) * short, rel=0.05)
    graphsplit.drop_recordings(fast)
    gc.collect()
    assert buffers() == 0


@pytest.mark.parametrize("name", ["Gemma3", "Qwen3.5"])
def test_a_returned_cache_is_the_users(wrapped, name):
    model = make(name, wrapped.device)
    fast, inputs = wrapped.compile(model), prompts(model, 6, 6)
    wanted, got = (each.generate(**inputs, **WHOLE, max_new_tokens=5) for each in (model, fast))
    fast.generate(**prompts(model, 6, 6), max_new_tokens=9)
    assert_close(tensors_in(cache_of(model, got)), tensors_in(cache_of(model, wanted)))
    more = torch.cat([wanted.sequences, inputs["input_ids"][:, :3]], 1)
    given = WHOLE | {"attention_mask": torch.ones_like(more), "max_new_tokens": 6}
    expected = model.generate(more, **{cache_keyword(model): cache_of(model, wanted)}, **given)
    for each in (model, fast):
        cache = copy.deepcopy(cache_of(model, got))
        output = each.generate(more, **{cache_keyword(model): cache}, **given)
        assert cache_of(model, output) is cache
        assert_close(output.logits, expected.logits)
        assert_close(tensors_in(cache), tensors_in(cache_of(model, expected)))


def test_keys_that_a_callback_keeps_stay_its_own(breakable):
    model = make("Llama", breakable.device)
    fast, cache, kept = breakable.compile(model), DynamicCache(), []

    def keep(ids, scores):
        kept.append(cache.layers[0].keys[:, :, -1:])
        return scores

    given = {cache_keyword(model): cache, "logits_processor": [keep], "max_new_tokens": 5}
    fast.generate(**prompts(model, 6), **given)
    fast.generate(**prompts(model, 6), max_new_tokens=9)
    assert torch.cat(kept, 2).equal(cache.layers[0].keys[:, :, -5:])


def test_an_error_in_the_loop_leaves_the_users_cache_whole(breakable):
    model = make("Llama", breakable.device)
    fast, inputs, caches = breakable.compile(model), prompts(model, 6), []
    for each in (model, fast):
        caches.append(DynamicCache())
        given = {cache_keyword(model): caches[-1], "max_new_tokens": 9}
        with pytest.raises(ZeroDivisionError):
            each.generate(
                **inputs, **given, logits_processor=[lambda i, s: s + 0 / (i.shape[1] - 9)]
            )
    fast.generate(**prompts(model, 7), max_new_tokens=5)
    assert_close(*map(tensors_in, caches))


@pytest.mark.parametrize("name", ["GPT-2", "Gemma3", "Qwen3.5"])
@pytest.mark.parametrize("kind", [DynamicCache, lambda config: StaticCache(config, 32)])
def test_a_loop_of_the_users_own(wrapped, name, kind):
    model = make(name, wrapped.device)
    fast, ids = wrapped.compile(model), prompts(model, 20, 17)
    caches = [kind(config=model.config) for _ in range(2)]
    with counting() as grown:
        for start, end in [(0, 4), (4, 7), *((n, n + 1) for n in range(7, 20))]:
            given = ids["input_ids"][:, start:end], ids["attention_mask"][:, :end]
            got, wanted = (
                each(given[0], attention_mask=given[1], **{cache_keyword(model): cache})
                for each, cache in zip((fast, model), caches, strict=True)
            )
            assert_close(got.logits, wanted.logits)
    assert (grown.calls, grown.fallbacks) == (15, 0)
    assert grown.replays >= 12


def test_plain_calls(wrapped):
    model = make("Qwen3", wrapped.device)
    fast = wrapped.compile(model)
    for number, lengths in enumerate([(9, 5), (17,), (6, 6, 3), (10, 7), (20,)]):
        inputs = prompts(model, *lengths)
        inputs |= {"labels": inputs["input_ids"], "use_cache": bool(number % 2)}
        with counting() as grown:
            got = fast(**inputs, return_dict=number != 3)
        wanted = model(**inputs, return_dict=number != 3)
        assert (type(got), len(got)) == (type(wanted), len(wanted))
        assert_close(got[:2], wanted[:2])
        assert grown.replays == (number >= 2)


@pytest.mark.parametrize("name", ["LlamaModel", "LlamaForSequenceClassification"])
def test_other_heads(wrapped, name):
    model = getattr(transformers, name)(make("Llama", "cpu").config).to(wrapped.device).eval()
    fast = wrapped.compile(model)
    with counting() as grown:
        for length in range(9, 14):
            inputs = prompts(model, length, 4)
            assert_close(fast(**inputs)[0], model(**inputs)[0])
    assert grown.replays == 3


def test_embeddings_streamers_and_stopping_criteria(wrapped):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append(None)

    model = make("Llama", wrapped.device)
    fast, inputs = wrapped.compile(model), prompts(model, 7, 3)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    stop = [lambda ids, scores, **_: ids[:, -1] % 4 == 0]
    grown = [check_generate(model, fast, inputs, stopping_criteria=stop) for _ in range(4)][-1]
    assert grown.replays == grown.calls
    for each, streamer in zip((model, fast), streams := [Streamer(), Streamer()], strict=True):
        each.generate(**inputs, streamer=streamer, max_new_tokens=9, eos_token_id=[*range(3, 30)])
    assert streams[0] == streams[1]


def test_hidden_states_and_attentions(wrapped):
    model = make("Llama", wrapped.device, attn_implementation="eager")
    fast, inputs = wrapped.compile(model), prompts(model, 7, 3)
    asked = WHOLE | {"output_hidden_states": True, "output_attentions": True, "max_new_tokens": 3}
    for _ in range(3):
        got, wanted = (each.generate(**inputs, **asked) for each in (fast, model))
        assert len(got.hidden_states[0]) == 3
        assert_close([got.hidden_states, got.attentions], [wanted.hidden_states, wanted.attentions])
        grown = check_generate(model, fast, inputs)
    assert grown.replays == grown.calls


def test_an_assistant_and_guidance(breakable):
    model, assistant = make("Mistral", breakable.device), make("Llama", breakable.device)
    fast, inputs = breakable.compile(model), prompts(model, 7) | {"max_new_tokens": 12}
    helpers = {"assistant_model": breakable.compile(assistant)}, {"guidance_scale": 2.0}
    for settings, own in zip(helpers, [{}, helpers[1]], strict=True):
        assert fast.generate(**inputs, **settings).equal(model.generate(**inputs, **own))


def test_a_peft_model_with_its_adapter_on_and_off(wrapped):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(make("Llama", wrapped.device), config).eval()
    fast, inputs = wrapped.compile(model), prompts(model, 7, 3)
    inner = model.get_base_model()
    for _ in range(3):
        with counting() as grown:
            on = [x.generate(**inputs, **WHOLE, max_new_tokens=6).logits for x in (fast, model)]
            with fast.disable_adapter():
                off = [
                    x.generate(**inputs, **WHOLE, max_new_tokens=6).logits for x in (fast, inner)
                ]
        assert_close([on[0], off[0]], [on[1], off[1]])
    assert not torch.allclose(on[0][0], off[0][0], atol=0.1)
    assert grown.replays == grown.calls == 12
    assert_close(fast(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("name", ["T5", "Whisper"])
def test_a_new_encoder_output_records_nothing(wrapped, name):
    model = make(name, wrapped.device)
    fast = wrapped.compile(model)
    for _ in range(3):
        check_generate(model, fast, prompts(model, 5))
    with assert_steady():
        for length in (1, 9, 300):
            check_generate(model, fast, prompts(model, length))


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.slow
def test_two_threads_from_cold(shipped, do_sample):
    model = make("Mixtral", shipped.device)
    fast, barrier = shipped.compile(model), threading.Barrier(2, timeout=300)
    settings = {"max_new_tokens": 10, "do_sample": do_sample, "top_k": 1 if do_sample else None}

    def in_step(ids, scores):
        barrier.wait()
        return scores

    def generate(inputs):
        return fast.generate(**inputs, **settings, logits_processor=[in_step])

    requests = [prompts(model, *lengths) for lengths in [(5,), (7,), (9, 3), (4,), (6,), (8,)]]
    with ThreadPoolExecutor(2) as pool, counting() as grown:
        got = [*pool.map(generate, requests)]
    assert_close(got, [model.generate(**inputs, max_new_tokens=10) for inputs in requests])
    assert (grown.calls, grown.fallbacks) == (60, 0)


def test_warm_up_needs_no_step(wrapped):
    model = make("GPT-2", wrapped.device, n_positions=128)
    fast = wrapped.compile(model)
    graphsplit.warm_up(fast, progress_bar=False)
    with assert_steady():
        for length in (3, 30, 100):
            check_generate(model, fast, prompts(model, length))

    def step(tokens):
        fast.generate(**prompts(model, tokens, tokens), max_new_tokens=2)

    graphsplit.warm_up(fast, step, progress_bar=False)
    with assert_steady():
        check_generate(model, fast, prompts(model, 30, 7))


@pytest.mark.parametrize(("graphs", "replays"), [("piecewise", 8), ("none", 0)])
def test_the_users_choice_of_graphs_holds(breakable, buffers, graphs, replays):
    model = make("Llama", breakable.device)
    fast, inputs = breakable.compile(model), prompts(model, 5)
    with graphsplit.use_graphs(graphs):
        grown = [check_generate(model, fast, inputs) for _ in range(6)][-1]
    assert (grown.replays, grown.fallbacks, buffers()) == (replays, 0, 0)


@pytest.mark.parametrize("name", ["Gemma3", "Qwen3-MoE", "Qwen3.5"])
@pytest.mark.parametrize("lengths", [(150,), (150, 1, 77)])
def test_bfloat16_takes_the_shortcuts(gpu, name, lengths):
    """Each step's logits are held to one eager pass over the tokens that were generated."""
    model = make(name, "cuda", initializer_range=0.1).bfloat16()
    fast, inputs = graphsplit.wrap(model, "breakable"), prompts(model, *lengths)
    switches = torch.backends.cuda.cudnn_sdp_enabled()
    for _ in range(3):
        got = fast.generate(**inputs, **WHOLE, max_new_tokens=6)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
    given = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    wanted = model.float()(got.sequences[:, :-1], **given).logits[:, -6:]
    assert (torch.stack(got.logits, 1) - wanted).norm() < 0.05 * wanted.norm()
    assert torch.backends.cuda.cudnn_sdp_enabled() == switches


@pytest.mark.hub
def test_a_pipeline():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    fast, texts = graphsplit.wrap(model, "breakable", simulate=True), []
    with counting() as grown:
        for each in (model, fast):
            pipe = transformers.pipeline("text-generation", each, tokenizer=tokenizer, device="cpu")
            stop = {"stop_strings": ["zz"], "tokenizer": tokenizer}
            texts.append(pipe("The sky is", max_new_tokens=8, do_sample=False, **stop))
    assert texts[0] == texts[1]
    assert grown.replays == 5


def test_a_text_that_ends_early(wrapped):
    """On a GPU, newer releases are then one step ahead, and undo it."""
    model = make("Gemma3", wrapped.device)
    fast, inputs = wrapped.compile(model), prompts(model, 7, 3) | {"max_new_tokens": 12}
    for end in model.generate(**inputs)[:, 7:13].T.tolist():
        got, wanted = (each.generate(**inputs, eos_token_id=end) for each in (fast, model))
        assert got.tolist() == wanted.tolist()
