import shutil

import pytest
import tokenizers
import transformers

from graphsplit.pytest_plugin import graphsplit_pin  # noqa: F401 - for an uninstalled checkout
from tests.qwen4exp.support import make_oracle


@pytest.fixture(scope="session")
def oracle():
    return make_oracle()


@pytest.fixture(scope="session")
def saved(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    oracle.save_pretrained(folder, max_shard_size="400KB")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    """A copy of the checkpoint that a test may change."""
    return shutil.copytree(saved, tmp_path / "a checkpoint")


@pytest.fixture
def tokenizer(folder):
    """Adds one to that copy."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trained.decoder = tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=256, special_tokens=["<pad>", "<eos>"])
    trained.train_from_iterator(["naïve 猫", *map(str, range(10_000, 12_000))], trainer)
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=trained, eos_token="<eos>")
    made.save_pretrained(folder)
    return made
