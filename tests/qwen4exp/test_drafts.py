"""Speculative decoding: it changes no token, whichever drafts are accepted."""

import itertools
import random
import shutil

import pytest
import torch

from graphsplit.testing import assert_steady
from qwen4exp import Prompt, Qwen4ExpError
from qwen4exp.engine.drafting import DraftPlanner
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.presets import config_from
from qwen4exp.model.state import StateLayout
from tests.qwen4exp.scripted import draft_all, generated, run, scripted
from tests.qwen4exp.support import (
    ODD_SIZES,
    OFFICIAL_CONFIG,
    PENALTIES,
    TINY,
    TWO_LAYERS,
    assert_rows_close,
    given_counts,
    ids_of,
    load,
    make_oracle,
    oracle_logits,
    quantized,
    read,
    tiny,
    tokens,
    write,
)
from tests.support import counting

# Their completions cross a page of 64 tokens, and the indexer's budget of 16.
PROMPTS = [ids_of(length) for length in (1, 50, 2, 3, 61, 13, 5)]
SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "seed": 11}
every_count = pytest.mark.parametrize("drafts", [1, 2, 3, 4])


@every_count
@pytest.mark.parametrize("sampling", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_same_tokens_at_every_accepted_length(device, drafts, sampling):
    """With small steps, decodes share theirs with prefills, and some must wait for room."""
    wanted = tokens(tiny(device), PROMPTS, 24, **sampling)
    llm = tiny(device, draft_tokens=drafts, max_num_seqs=5, max_num_batched_tokens=19)
    assert tokens(llm, PROMPTS[:3], 24, **sampling) == wanted[:3]
    scripts = scripted(llm, PROMPTS, wanted, **sampling)
    gains = run(llm, scripts)
    assert generated(scripts) == wanted
    assert all({*each[1:]} == {*range(1, drafts + 2)} for each in gains)


@pytest.mark.parametrize(("mode", "drafts"), [("compiled", 2), ("breakable", 1), ("breakable", 4)])
@pytest.mark.slow
def test_modes_replay_full_graphs(device, monkeypatch, mode, drafts):
    wanted = tokens(tiny(device), PROMPTS, 20)
    sizes = {"max_num_seqs": 5, "max_num_batched_tokens": 32, "capture_sizes": [4, 8, 32]}
    counts = given_counts(monkeypatch)
    llm = tiny(device, mode=mode, draft_tokens=drafts, **sizes)
    with assert_steady():
        for count in (7, 1, 3):
            scripts = scripted(llm, PROMPTS[:count], wanted[:count])
            run(llm, scripts)
            assert generated(scripts) == wanted[:count]

    for prompt in PROMPTS[2:4] + PROMPTS[:1]:
        llm._engine.add(Prompt(prompt), SamplingParams(max_tokens=20))
    llm._engine.step()
    counts.clear()
    with counting() as grown:
        llm._engine.step()
    assert (grown.replays, sum(count is None for count in counts)) == (1 + drafts, 0)


@pytest.mark.parametrize("mode", ["eager", "breakable"])
def test_the_number_of_drafts_may_change_at_every_step(device, mode):
    """A narrow step must still apply all the drafts that a wide one accepted."""
    settings = SAMPLED | PENALTIES
    wanted, draw = tokens(tiny(device), PROMPTS, 24, **settings), random.Random(0)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "capture_sizes": [4, 32]}
    llm = tiny(device, mode=mode, draft_tokens=3, **sizes)
    llm._engine.planner.best_count = lambda requests: draw.randint(0, 3)
    with assert_steady(replays=mode != "eager"):
        for count in (7, 1):
            scripts = scripted(llm, PROMPTS[:count], wanted[:count], adapts=True, **settings)
            gains = run(llm, scripts)
            assert generated(scripts) == wanted[:count]
            assert max(map(max, gains)) > 2


def test_drafting_stops_when_it_fails_and_resumes_when_it_would_pay(device):
    config = TWO_LAYERS | {"num_experts_per_tok": 8}  # So that further rows read no more experts.
    plain, llm = (tiny(device, config, draft_tokens=drafts) for drafts in (0, 2))
    (wanted,), engine = tokens(plain, [[5]], 400), llm._engine
    assert tokens(llm, [[5]], 60) == [wanted[:60]]
    assert 0 < engine.drafted < 15
    (gains,) = run(llm, scripts := scripted(llm, [[5]], [wanted], [400], adapts=True))
    assert generated(scripts) == [wanted]
    assert gains[:10] == [1] * 10
    assert min(gains[-20:-1]) > 1


@pytest.mark.parametrize(
    ("acceptance", "requests", "count"),
    [(0, 1, 0), (0.36, 1, 0), (0.9, 1, 4), (0.6, 16, 0), (0.6, 256, 2), (0.1, 256, 0)],
)
def test_the_count_at_the_real_shape(acceptance, requests, count):
    """At 16 requests each further row brings new experts to read. At 256 all are read anyway."""
    config = config_from(OFFICIAL_CONFIG)
    layout = StateLayout(config, torch.bfloat16, torch.float32, drafts=4)
    planner = DraftPlanner(Qwen4Exp(config).bfloat16(), layout)
    draws = torch.rand(4000, 4, generator=torch.Generator().manual_seed(0))
    planner.observe(4, (draws < acceptance).cumprod(1).sum(1).tolist())
    assert planner.best_count(requests) == count


@pytest.mark.parametrize(
    "changes",
    [
        {"mtp": {"layer_types": ["linear_attention"]}},
        {"mtp": {"x": 1}},
        {"mtp_num_hidden_layers": 2},
    ],
)
def test_a_draft_layer_of_another_kind_is_refused(changes):
    with pytest.raises(Qwen4ExpError, match=r"mtp[._]\w+ is "):
        tiny(config=TINY | changes, draft_tokens=1)
    assert tokens(tiny(config=TINY | changes), [[5]]) == tokens(tiny(), [[5]])


def test_piecewise_graphs(wrapped):
    wanted = tokens(tiny(wrapped.device), PROMPTS[:3])
    options = wrapped.options | {"mode": wrapped.mode, "max_num_batched_tokens": 16}
    llm = tiny(wrapped.device, draft_tokens=2, graphs="piecewise", capture_sizes=[16], **options)
    with assert_steady():
        run(llm, scripts := scripted(llm, PROMPTS[:3], wanted))
    assert generated(scripts) == wanted


@pytest.mark.parametrize(
    ("changes", "options"),
    [(ODD_SIZES, {}), ({}, {"recurrent_dtype": "float16"}), ({}, {"indexer_dtype": "fp8"})],
    ids=["odd sizes", "half state", "fp8 indexer"],
)
def test_other_configs(device, changes, options):
    embeddings, positions = (
        torch.randn(9, (TINY | changes)["hidden_size"]),
        torch.randint(99, (3, 9)),
    )
    prompts = [PROMPTS[1], Prompt(ids_of(9), embeddings, positions)]
    wanted = tokens(tiny(device, TINY | changes, **options), prompts, 24)
    llm = tiny(device, TINY | changes, draft_tokens=3, **options)
    run(llm, scripts := scripted(llm, prompts, wanted))
    assert generated(scripts) == wanted


@every_count
def test_rejected_tokens_leave_no_trace(device, drafts):
    """Not even in the last bit, when they fill every kind of state with NaN."""
    prompts, logits = [PROMPTS[1]], []
    (wanted,) = tokens(tiny(device), prompts, 30)
    poison = min({*range(2, 256)} - {*PROMPTS[1], *wanted})
    for poisons in (False, True):
        llm = tiny(device, draft_tokens=drafts)
        ((request, script),) = scripted(llm, prompts, [wanted], keeps_logits=True).items()
        if poisons:
            llm._engine.model.embed_tokens.weight[poison] = torch.nan
            own = script.drafts[50:80]
            own[own != own.new_tensor(wanted)] = poison
        run(llm, {request: script})
        logits.append(torch.cat(request.logits)[:79])
    assert torch.equal(*logits)
    assert_rows_close(logits[1], tiny(device).logits(PROMPTS[1] + wanted[:-1]))


@pytest.mark.parametrize("drafts", [1, 4])
def test_the_end_inside_a_draft(device, drafts):
    """By a stop token, by `max_tokens` and by `max_model_len`, with all drafts right."""
    prompt = ids_of(55)
    (whole,) = tokens(tiny(device), [prompt], 20)
    llm = tiny(device, draft_tokens=drafts, max_model_len=64)
    for count in range(1, 8):
        stop = whole[count - 1]
        ends = [
            ({"max_tokens": count}, count, "length"),
            ({"stop_ids": frozenset([stop])}, whole.index(stop) + 1, "stop"),
        ]
        for sampling, length, reason in ends:
            run(llm, scripts := scripted(llm, [prompt], [whole], [drafts], **sampling))
            (request,) = scripts
            assert (request.generated, request.finish_reason) == (whole[:length], reason)
            assert len(request.logprobs) == length
    run(llm, scripts := scripted(llm, [prompt], [whole], [drafts]))
    assert generated(scripts) == [whole[:9]]


@every_count
def test_rows_past_the_limit_harm_nobody(device, drafts):
    """The limit is a page's end, and the slot's last request had a second page, now another's."""
    plain, llm = tiny(device), tiny(device, draft_tokens=drafts, max_num_seqs=2)
    for new_tokens in range(2, 2 * drafts + 4):
        prompts = [ids_of(64 - new_tokens), ids_of(30)]
        wanted = [*tokens(plain, prompts[:1], new_tokens), *tokens(plain, prompts[1:], 10)]
        tokens(llm, [ids_of(70)], 1)
        scripts = scripted(llm, prompts[:1], wanted[:1], [drafts])
        scripts |= scripted(llm, prompts[1:], wanted[1:], [0])
        run(llm, scripts)
        assert generated(scripts) == wanted


def test_sampling_keeps_the_distribution(device):
    """Of the second and third token together, where the draft is the likeliest pair."""
    config = TINY | {"vocab_size": 4, "num_hidden_layers": 1, "ple_layer_ids": []}
    plain, count, prompt = tiny(device, config), 3000, [2, 3]
    wanted = torch.zeros(4, 4, dtype=torch.float64)
    for first, second in itertools.product(range(4), repeat=2):
        *_, p1, p2, p3 = plain.logits([*prompt, first, second]).double().softmax(-1)
        wanted[second] += p1[first] * p2[second] * p3
    likeliest = divmod(int(wanted.argmax()), 4)

    sizes = {"max_num_seqs": 500, "max_num_batched_tokens": 1500, "max_model_len": 8}
    engine = draft_all(tiny(device, config, draft_tokens=2, **sizes))._engine
    requests = [
        engine.add(Prompt(prompt), SamplingParams(max_tokens=3, temperature=1, seed=seed))
        for seed in range(count)
    ]
    while not all(request.finish_reason for request in requests):
        engine.step()
        engine.decode_state.tokens[:, 1:] = torch.tensor(likeliest)
    assert 0.1 < engine.accepted / engine.drafted < 0.9
    pairs = torch.tensor([4 * each.generated[1] + each.generated[2] for each in requests])
    expected = count * wanted.flatten()
    assert expected.min() > 5
    chi_square = ((pairs.bincount(minlength=16) - expected) ** 2 / expected).sum()
    assert chi_square < 37.7, "which 15 degrees of freedom pass one time in a thousand"


def test_acceptance_rate():
    llm, wanted = tiny(draft_tokens=4), tokens(tiny(), PROMPTS[:2], 1 + 4 * 5)
    assert llm.acceptance_rate is None
    run(llm, scripted(llm, PROMPTS[:2], wanted, [3]))
    assert llm.acceptance_rate == 0.75
    llm, stop_ids = tiny(draft_tokens=4), frozenset(wanted[0][2:3])
    run(llm, scripted(llm, PROMPTS[:1], wanted[:1], [3], stop_ids=stop_ids))
    assert llm.acceptance_rate == 1, "the wrong draft lies past the stop token"
    plain = tiny()
    tokens(plain, PROMPTS[:2])
    assert plain.acceptance_rate is None


class DraftOracle:
    """transformers has no draft layer, but one QSA layer with a mixer is most of one."""

    def __init__(self):
        self.model = make_oracle(
            num_hidden_layers=1, layer_types=["full_attention"], ple_layer_ids=[]
        ).model
        self.own = {f"fc_{name}": torch.randn(64, 64) / 8 for name in ("embedding", "hidden")}
        self.own["pre_fc_norm_embedding"] = torch.randn(64) * 0.3
        self.own["pre_fc_norm_hidden"] = torch.randn(256) * 0.3

    def tensors(self):
        layer = {n: t for n, t in self.model.state_dict().items() if "embed_tokens" not in n}
        own = {f"{name}.weight": tensor for name, tensor in self.own.items()}
        return {f"mtp.{name}": tensor for name, tensor in (layer | own).items()}

    def drafts(self, target, ids, count):
        """After `ids`, whose last token the target has not computed."""
        streams, _ = mixer_input(target.model, ids[:-1])
        ids = [*ids]
        for _ in range(count):
            token = self._projected("embedding", target.model.embed_tokens(torch.tensor(ids[1:])))
            y = (self._projected("hidden", streams) + token).flatten(1)
            swap = lambda _, args, y=y: (y.view(args[0].shape), *args[1:])  # noqa: E731
            with self.model.layers[0].register_forward_pre_hook(swap):
                y, hidden = mixer_input(self.model, ids[1:])
            streams = torch.cat([streams, y[-1:]])
            ids.append(int(target.lm_head(hidden[-1]).argmax()))
        return ids[-count:]

    def _projected(self, name, x):
        x = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        x = x * (1 + self.own[f"pre_fc_norm_{name}"])
        return x.view(len(x), -1, 64) @ self.own[f"fc_{name}"].T


def mixer_input(model, ids):
    """And its output."""
    seen = []
    with model.hyper_connection_mixer.register_forward_pre_hook(lambda _, args: seen.extend(args)):
        hidden = model(torch.tensor([ids]), use_cache=False).last_hidden_state
    return seen[0].reshape(len(ids), -1), hidden[0]


@pytest.mark.parametrize(("chunk", "pause"), [(7, 0), (256, 0), (256, 6)])
def test_drafts_are_those_of_the_checkpoints_layer(oracle, folder, device, chunk, pause):
    """Its own state is rolled back too, and is whole after some first steps without drafts."""
    drafter, prompt = DraftOracle(), ids_of(22)
    write(folder, read(folder) | drafter.tensors())
    (wanted,) = tokens(load(folder, device), [prompt], 26)
    llm = load(folder, device, draft_tokens=3, max_num_batched_tokens=chunk)
    scripts, decode_state, seen = scripted(llm, [prompt], [wanted]), llm._engine.decode_state, {}
    steps = itertools.count()
    llm._engine.planner.best_count = lambda requests: 3 * (next(steps) >= pause)
    run(
        llm,
        scripts,
        lambda: seen.setdefault(int(decode_state.indices[1]), decode_state.tokens[1].tolist()),
    )
    seen = {index: made for index, made in seen.items() if 22 + pause <= index < 44}
    assert len(seen) > 7 - pause // 2
    for index, (_, *made) in seen.items():
        assert made == drafter.drafts(oracle, (prompt + wanted)[: index + 1], 3)
    assert_rows_close(llm.logits(prompt), oracle_logits(oracle, prompt))


def test_a_prompts_own_embeddings_reach_the_draft_layer(device):
    """Without PLE, nothing else reads a prompt's ids."""

    def state(prompt):
        config = TINY | {"ple_layer_ids": []}
        engine = tiny(device, config, draft_tokens=4, max_num_batched_tokens=5)._engine
        request = engine.add(prompt, SamplingParams(max_tokens=9))
        while not request.steps_in_flight:
            engine.step()
        return engine.pool.layers[-1]["kv_cache"][1, :12].clone()

    ids, table = ids_of(12), tiny(device)._engine.model.embed_tokens.weight
    assert torch.equal(state(Prompt([7] * 12, table[ids])), state(Prompt(ids)))


def test_an_fp8_checkpoint_drafts_as_its_dequantised_one(folder, device):
    plain, drafts = read(folder), []
    plain |= {name: x for name, x in DraftOracle().tensors().items() if ".experts." not in name}
    for name in [name for name in plain if "layers.0.mlp.experts." in name]:
        plain["mtp." + name[name.index("layers.0.") :]] = plain[name].flip(0)
    for tensors in quantized(plain):
        write(folder, tensors)
        llm = draft_all(load(folder, device, draft_tokens=4))
        drafts.append((tokens(llm, PROMPTS[1:3]), llm._engine.decode_state.tokens[1:3].tolist()))
    assert drafts[0] == drafts[1]


def test_checkpoint_without_a_draft_layer(saved, tmp_path):
    with pytest.raises(Qwen4ExpError, match=r"has no mtp\.\* tensors.*set draft_tokens to 0"):
        load(saved, draft_tokens=1)
    folder, tensors = shutil.copytree(saved, tmp_path / "partial"), DraftOracle().tensors()
    del tensors["mtp.fc_hidden.weight"]
    write(folder, read(folder) | tensors)
    with pytest.raises(Qwen4ExpError, match=r"'mtp\.fc_hidden\.weight' is missing"):
        load(folder, draft_tokens=1)
