"""An encoder needs no options: requests of mixed shapes replay, and give eager's results."""

import copy
import random

import pytest
import torch
import transformers
from transformers.models.bert.modeling_bert import BertPooler

import graphsplit
from tests.adapter.models import STACK, VOCABULARY, make
from tests.support import counting, line_of

SMALL = STACK | {"num_hidden_layers": 1, "max_position_embeddings": 50, "pad_token_id": 1}
SPECIAL_TOKENS = dict.fromkeys(["eos_token_id", "cls_token_id", "sep_token_id"], 2)
ENCODERS = {
    "BertForTokenClassification": SMALL,
    "RobertaForSequenceClassification": SMALL,  # It counts its positions by a cumulative sum.
    "DistilBertForMaskedLM": SMALL | {"hidden_dim": 48},
    "MPNetModel": SMALL,  # It has its own attention.
    "ModernBertModel": SMALL | SPECIAL_TOKENS | {"num_hidden_layers": 2, "local_attention": 4},
}
ONE_BUCKET = [(3, 9), (4, 4), (4, 16), (3, 5)]
WORDS = [
    "the",
    "cat",
    "sat",
    "on",
    "a",
    "mat",
    "while",
    "dogs",
    "ran",
    "far",
    "over",
    "green",
    "hills",
    "and",
    "people",
    "talk",
]


def request(model, batch, length):
    """A batch that is padded on the right. Its first text fills it."""
    lengths = torch.randint(2, length + 1, (batch, 1))
    lengths[0] = length
    mask = torch.arange(length) < lengths
    ids = torch.randint(3, VOCABULARY, mask.shape).where(mask, 1)
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}


def serve(model, fast, requests):
    with counting() as grown:
        results = [fast(**given) for given in requests]
    for got, given in zip(results, requests, strict=True):
        torch.testing.assert_close(dict(got), dict(model(**given)))
    return grown


def traffic(count):
    draw = random.Random(count).randint
    return [(draw(1, 8), draw(4, 48)) for _ in range(count)]


def assert_only_the_pooler_is_cut(report):
    cuts = [cut.source for cut in report.uncaptured if "keys are real" not in cut.cause]
    assert (cuts, report.graph_breaks) == ([line_of(BertPooler.forward, "[:, 0]")], 0)


def test_mixed_requests_replay(wrapped):
    model = make("BertModel", wrapped.device, **SMALL)
    fast = wrapped.compile(model)
    serve(model, fast, [request(model, *shape) for shape in traffic(60)])
    grown = serve(model, fast, [request(model, *shape) for shape in traffic(40)])
    assert (grown.calls, grown.fallbacks) == (40, 0)
    assert grown.replays >= 32
    assert_only_the_pooler_is_cut(graphsplit.explain(fast, **request(model, 3, 9)))


@pytest.mark.parametrize("name", ENCODERS)
def test_each_kind_of_encoder(wrapped, name):
    model = make(name, wrapped.device, **ENCODERS[name])
    requests = [request(model, *shape) for shape in ONE_BUCKET]
    fast = wrapped.compile(model)
    serve(model, fast, requests)
    grown = serve(model, fast, [request(model, 4, 7), request(model, 3, 12)])
    assert grown.replays == grown.calls == 2


def test_every_argument_with_tokens_is_padded(wrapped):
    model = make("BertForSequenceClassification", wrapped.device, **SMALL)

    def with_more(batch, length):
        given = request(model, batch, length)
        ids = given.pop("input_ids")
        given["inputs_embeds"] = model.get_input_embeddings()(ids)
        positions = torch.arange(length, device=ids.device).flip(0)[None]
        return given | {
            "token_type_ids": ids % 2,
            "position_ids": positions,
            "labels": ids[:, 0] % 2,
        }

    grown = serve(model, wrapped.compile(model), [with_more(*shape) for shape in ONE_BUCKET])
    assert grown.recordings == 1
    assert grown.replays >= 1


def test_warm_up_needs_no_step(wrapped):
    model = make("RobertaModel", wrapped.device, **SMALL | {"type_vocab_size": 1})
    fast = wrapped.compile(model, capture_sizes=[50, 64])
    graphsplit.warm_up(fast, progress_bar=False)
    reordered = dict(reversed(request(model, 5, 48).items()))
    with graphsplit.testing.assert_steady():
        assert serve(model, fast, [request(model, 1, 4), reordered]).replays == 2
    graphsplit.drop_recordings(fast)
    assert serve(model, fast, [request(model, 5, 48)]).replays == 0


def test_the_users_token_dims_win(breakable):
    model = make("BertModel", breakable.device, **SMALL)
    dims = {"input_ids": 0, "attention_mask": 0}
    fast = breakable.compile(model, token_dims=dims, capture_sizes=[4])
    serve(model, fast, [request(model, batch, 9) for batch in (2, 3, 4)])
    assert [serve(model, fast, [request(model, 3, n)]).replays for n in (9, 8)] == [1, 0]


def test_a_call_without_tokens_gets_the_models_own_error(breakable):
    with pytest.raises(ValueError, match="exactly one of input_ids or inputs_embeds"):
        breakable.compile(make("BertModel", breakable.device, **SMALL))()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    make("BertForSequenceClassification", "cpu", **SMALL, num_labels=1).save_pretrained(folder)
    return str(folder)


def texts(batch, length):
    """The first has this many tokens, with the two that the tokenizer adds."""
    lengths = [length, *(random.randint(3, length) for _ in range(batch - 1))]
    return [" ".join(random.choices(WORDS, k=each - 2)) for each in lengths]


def encode(model, fast, shapes):
    with counting() as grown:
        for batch in (texts(*shape) for shape in shapes):
            torch.testing.assert_close(fast.encode(batch), model.encode(batch))
    return grown


@pytest.fixture
def embedder(checkpoint, device):
    from sentence_transformers import SentenceTransformer

    random.seed(0)
    return SentenceTransformer(checkpoint, device=device)


def test_encode(wrapped, embedder):
    before = [(type(module), {*vars(module)}) for module in embedder.modules()]
    fast = wrapped.compile(embedder, capture_sizes=[16])
    graphsplit.warm_up(fast, progress_bar=False)
    grown = encode(embedder, fast, [*ONE_BUCKET, (1, 7)])
    assert grown.replays == grown.calls == 5
    assert [(type(module), {*vars(module)}) for module in embedder.modules()] == before
    assert_only_the_pooler_is_cut(graphsplit.explain(fast, texts(3, 9)))


def test_the_wrapper_follows_a_replaced_transformer(breakable, embedder):
    fast = breakable.compile(embedder)
    assert encode(embedder, fast, ONE_BUCKET).replays
    embedder[0].model = make("BertModel", breakable.device, **SMALL)
    embedder[0].model.register_forward_hook(pytest.fail)  # `encode` calls `forward` itself.
    assert encode(embedder, fast, ONE_BUCKET).replays


def test_a_wrapped_transformer_can_be_assigned_back(wrapped, embedder):
    fast = copy.deepcopy(embedder)
    fast[0].model = wrapped.compile(fast[0].model)
    assert encode(embedder, fast, ONE_BUCKET).replays


def test_predict_and_rank(wrapped, checkpoint):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(checkpoint, device=wrapped.device)
    fast = wrapped.compile(model)
    for batch, length in ONE_BUCKET:
        pairs = [("cat", text) for text in texts(batch, min(length, 14))]
        torch.testing.assert_close(fast.predict(pairs), model.predict(pairs))
    documents = ["a mat", "dogs ran far", "people talk"]
    with counting() as grown:
        ranked = fast.rank("the cat", documents)
    torch.testing.assert_close(ranked, model.rank("the cat", documents))
    assert grown.replays == 1


@pytest.mark.hub
@pytest.mark.slow
def test_minilm(wrapped):
    from sentence_transformers import SentenceTransformer

    random.seed(0)
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=wrapped.device)
    fast = wrapped.compile(model)
    encode(model, fast, traffic(60))
    grown = encode(model, fast, traffic(20))
    assert (grown.calls, grown.fallbacks) == (20, 0)
    assert grown.replays >= 16
