import json

import pytest

from qwen4exp import cli
from tests.qwen4exp.support import load, tiny, tokens

FLAGS = ["--mode", "eager", "--dtype", "float32", "--device", "cpu", "--max-model-len", "512"]


def generate(*words):
    return cli.main(["generate", *map(str, words), *FLAGS])


def test_text_and_ids(folder, tokenizer, capsys):
    assert generate(folder, "--prompt", "猫 10234", "--ids", "[5, 6, 7]", "--max-tokens", 6) == 0
    text, ids = load(folder).generate(["猫 10234", [5, 6, 7]], 6)
    assert capsys.readouterr().out.splitlines() == [text.text, ",".join(map(str, ids.token_ids))]


def test_json_and_sampling(capsys):
    sampling = ["--temperature", 0.8, "--top-k", 9, "--top-p", 0.9, "--seed", 4, "--logprobs", 2]
    generate("tiny", "--random-weights", "--prompt", "hi", "--json", "--ignore-eos", *sampling)
    printed = json.loads(capsys.readouterr().out)
    wanted = tokens(tiny(), ["hi"], 32, temperature=0.8, top_k=9, top_p=0.9, seed=4)
    assert [printed["token_ids"]] == wanted
    assert (len(printed["logprobs"]), len(printed["top_logprobs"][0])) == (32, 2)


def test_drafts_and_fp8_indexer(capsys):
    flags = "--draft-tokens", 2, "--indexer-dtype", "fp8", "--ignore-eos"
    assert generate("tiny", "--random-weights", "--ids", "5,6", *flags) == 0
    (out, error), llm = capsys.readouterr(), tiny(draft_tokens=2, indexer_dtype="fp8")
    assert [json.loads(f"[{out}]")] == tokens(llm, [[5, 6]], 32)
    assert error == f"Drafts accepted: {llm.acceptance_rate:.1%}\n"


def test_control_characters_are_shown_and_not_sent(capsys):
    generate("tiny", "--random-weights", "--prompt", "a", "--max-tokens", 400, "--ignore-eos")
    printed = capsys.readouterr().out
    assert "\\x0" in printed
    assert not {chr(code) for code in range(32)} - {"\n", "\t"} & set(printed)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent", "--ids", "1"], "'absent' is not a folder"),
        (["tiny", "--ids", "1"], "pass --random-weights"),
        (["absent", "--ids", "1", "--top-p", "7"], "top_p must be"),
        (["tiny", "--random-weights", "--ids", "999"], "outside the vocabulary"),
        (["tiny", "--random-weights", "--prompt", ""], "the prompt is empty"),
    ],
)
def test_errors(capsys, words, message):
    assert generate(*words) == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error


@pytest.mark.parametrize(("words", "message"), [([], "--prompt"), (["--ids", "a"], "like 1,2,3")])
def test_usage_errors(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        generate("tiny", *words)
    assert message in capsys.readouterr().err.splitlines()[-1]
