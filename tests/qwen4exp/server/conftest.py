import pytest

from tests.qwen4exp.server.support import LONGEST, VOCABULARY, byte_level_tokenizer, serving
from tests.qwen4exp.support import load, make_oracle


@pytest.fixture(scope="session")
def chat_tokenizer():
    return byte_level_tokenizer()


@pytest.fixture(scope="session")
def checkpoint(chat_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2, "ple_layer_ids": [1]}
    # As in the real model, the end of a turn is the tokenizer's stop token, and not the config's.
    make_oracle(vocab_size=VOCABULARY, eos_token_id=VOCABULARY + 9, **layers).save_pretrained(
        folder
    )
    (folder / "generation_config.json").write_text('{"temperature": 0.8, "top_k": 20}')
    chat_tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def llm(checkpoint):
    return load(checkpoint, max_num_seqs=32)


@pytest.fixture(scope="session")
def server(checkpoint, tmp_path_factory):
    sizes = "--max-model-len", LONGEST, "--max-num-seqs", 32, "--max-num-batched-tokens", 128
    log = tmp_path_factory.mktemp("server") / "log"
    flags = *sizes, "--max-queued-requests", 96, "--device", "cpu"
    with serving(log, checkpoint, *flags, key="sesame") as server:
        yield server
        assert "Traceback" not in server.log
