"""Images over HTTP. Every host here is a server of the test's own, on loopback."""

import asyncio
import http.server
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import pytest
from PIL import Image

from qwen4exp import Qwen4ExpError
from qwen4exp.media import images
from qwen4exp.server import media_loader, media_sources, protocol
from qwen4exp.server.errors import ApiError
from qwen4exp.server.media_loader import MediaLoader
from qwen4exp.server.media_memory import MediaMemory
from qwen4exp.server.media_sources import MediaSources
from tests.qwen4exp.media.support import data_url, picture, saved_as, seeing
from tests.qwen4exp.server.support import serving

CAT, DOG = saved_as(picture(320, 320, 1)), saved_as(picture(99, 200, 2), "JPEG")
CHAT = "/v1/chat/completions"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route, _, target = self.path.partition("?")
        if route == "/stall":
            return self.server.has_ended.wait()
        self.send_response({"/cat": 200, "/to": 302, "/loop": 302}.get(route, 404))
        self.send_header("Location", target or "/loop")
        self.end_headers()
        self.wfile.write(CAT)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """The first is allowed."""
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for each in servers:
        each.paths, each.name, each.has_ended = (
            [],
            f"127.0.0.1:{each.server_port}",
            threading.Event(),
        )
        threading.Thread(target=each.serve_forever, daemon=True).start()
    yield servers
    for each in servers:
        each.has_ended.set()
        each.shutdown()
        each.server_close()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """An allowed folder, beside one whose name starts alike."""
    root = tmp_path_factory.mktemp("files")
    for name in "media", "media2":
        (root / name).mkdir()
        (root / name / "a cat.png").write_bytes(CAT)
    (root / "media/link.png").symlink_to(root / "media2/a cat.png")
    os.mkfifo(root / "media/pipe")
    return root / "media"


@pytest.fixture(scope="module")
def server(vision_checkpoint, hosts, files, tmp_path_factory):
    flags = "--allowed-media-domains", hosts[0].name, "--allowed-local-media-path", files
    flags += "--limit-mm-per-prompt.image", 4, "--max-model-len", 512, "--device", "cpu"
    with serving(tmp_path_factory.mktemp("server") / "log", vision_checkpoint[0], *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def llm(vision_checkpoint):
    return seeing(vision_checkpoint[0])


def user(*urls, text="the cat?", role="user"):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return {"role": role, "content": [*parts, {"type": "text", "text": text}]}


def reply(server, messages, **more):
    extra = {"return_token_ids": True, **more}
    return server.client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=6, temperature=0, extra_body=extra
    )


def test_a_conversation(server, llm):
    messages = [user(data_url(CAT), data_url(DOG))]
    for turn, new_tokens in enumerate([100 + 18, 0, 9]):
        before, got = server.metrics()["vision_tokens_total"], reply(server, messages)
        assert got.choices[0].token_ids == llm.chat(messages, 6)[0].token_ids
        assert server.metrics()["vision_tokens_total"] - before == new_tokens
        assert (got.usage.prompt_tokens_details.cached_tokens > 118) == (turn > 0)
        count = json.loads(server.call("/tokenize", {"messages": messages})[1])["count"]
        assert count == got.usage.prompt_tokens
        later = [data_url(saved_as(picture(96, 96)))] * turn
        messages += [{"role": "assistant", "content": "mat"}, user(*later)]


def test_calls_at_once(server, llm):
    chats = [[user(*[data_url(saved_as(picture(90, 99, n)))] * (n % 3))] for n in range(9)]
    with ThreadPoolExecutor(9) as threads:
        got = [each.choices[0].token_ids for each in threads.map(lambda x: reply(server, x), chats)]
    assert got == [each.token_ids for each in llm.chat(chats, 6)]


def test_allowed_hosts_and_files(server, llm, hosts, files):
    wanted = llm.chat([user(data_url(CAT))], 6)[0].token_ids
    host = f"http://{hosts[0].name}"
    for url in f"{host}/cat", f"{host}/to?/cat", (files / "a cat.png").as_uri():
        assert reply(server, [user(url)]).choices[0].token_ids == wanted


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://{other}/cat", "--allowed-media-domains"),
        ("http://{host}/to?http://{other}/cat", "redirects to .*--allowed-media-domains"),
        ("http://{host}@{other}/cat", "--allowed-media-domains"),
        ("http://{host}\\@{other}/cat", "--allowed-media-domains"),
        (
            "http://{host}/to?file://{files}/a%20cat.png",
            "--allowed-media-domains|cannot be fetched",
        ),
        ("http://{host}/loop", "redirects"),
        ("http://{host}/absent", "status 404"),
        ("http://[", "cannot be fetched|--allowed-media-domains"),
        ("file://{files}2/a%20cat.png", "--allowed-local-media-path"),
        ("file://{files}2/absent.png", "--allowed-local-media-path"),
        ("file://{files}/../media2/a%20cat.png", "--allowed-local-media-path"),
        ("file://{files}/link.png", "--allowed-local-media-path"),
        ("file://{files}/%00", "--allowed-local-media-path"),
        ("file://{files}/pipe", "no file"),
        ("{files}/a cat.png", "not a URL.*--allowed-local-media-path"),
        ("data:image/png;base64,?", "not base64"),
        (data_url(CAT[:400]), "damaged"),
    ],
    ids=range(17),
)
def test_refused_urls(server, hosts, files, url, cause):
    url = url.format(host=hosts[0].name, other=hosts[1].name, files=files)
    with pytest.raises(Exception, match=f"400.*image 1: .*({cause})"):
        reply(server, [user(data_url(DOG), url)])
    assert hosts[1].paths == []


@pytest.mark.parametrize(
    ("messages", "more", "cause"),
    [
        ([user(*[data_url(DOG)] * 3), user(*[data_url(DOG)] * 2)], {}, "--limit-mm-per-prompt"),
        ([user(data_url(DOG), role="developer")], {}, "system message"),
        ([user(7)], {}, "not a URL"),
        ([user() | {"content": [{"type": "image", "path": "a.png"}]}], {}, "not a URL"),
        ([user() | {"content": [{"type": "video", "video": "a", "fps": 1}]}], {}, "have 'fps'"),
        ([user() | {"images": ["abcd"]}], {}, "parts of its content"),
        ([user(*[data_url(saved_as(picture(400, 400)))] * 4)], {}, "context_length_exceeded"),
        ([user(data_url(CAT), text="猫 too" * 400)], {}, "context_length_exceeded"),
        ([user(data_url(DOG))], {"mm_processor_kwargs": {"size": 1}}, "each key of"),
        (
            [user(data_url(DOG))],
            {"mm_processor_kwargs": dict.fromkeys(["min_pixels", "max_pixels"], 2**30)},
            "limit is 16,384",
        ),
    ],
    ids=range(10),
)
def test_refused_calls(server, messages, more, cause):
    status, text = server.call(CHAT, {"messages": messages, **more})
    assert (status, cause in text) == (400, True), text


def test_only_media_may_make_a_body_large(server, llm):
    noise = numpy.random.default_rng(0).integers(256, size=(1500, 1500, 3), dtype=numpy.uint8)
    url = data_url(saved_as(Image.fromarray(noise), "BMP"))
    assert len(url) > 8 * 2**20
    messages = [user(url, data_url(DOG), text='"url": "data:, "')]
    assert reply(server, messages).choices[0].token_ids == llm.chat(messages, 6)[0].token_ids
    for body in {"messages": [user(text=url)]}, {"messages": [user()], "metadata": {"url": url}}:
        assert server.call(CHAT, body)[0] == 413


def read(sources, url, count=lambda size: None):
    return asyncio.run(sources.read(url, count))


def test_nothing_is_reached_by_default(hosts, files):
    with pytest.raises(Qwen4ExpError, match="--allowed-media-domains"):
        read(MediaSources(), f"http://{hosts[1].name}/cat")
    with pytest.raises(Qwen4ExpError, match="--allowed-local-media-path"):
        read(MediaSources(), (files / "a cat.png").as_uri())
    assert hosts[1].paths == []
    assert read(MediaSources(["127.0.0.1"]), f"http://{hosts[0].name}/cat") == CAT


@pytest.mark.parametrize(
    "given",
    [(["https://example.com"],), (["*.example.com"],), (["a,b"],), ([], ""), ([], "absent")],
)
def test_bad_flags(given):
    with pytest.raises(Qwen4ExpError, match="--allowed-"):
        MediaSources(*given)


def test_a_host_that_stalls(hosts, monkeypatch):
    monkeypatch.setattr(media_sources, "FETCH_SECONDS", 0.2)
    with pytest.raises(Qwen4ExpError, match="takes too long"):
        read(MediaSources([hosts[0].name]), f"http://{hosts[0].name}/stall")


@pytest.fixture
def loading(llm, hosts):
    """A loader of its own, in this process, which lists what it decodes."""
    loader = MediaLoader(llm._media, MediaSources([hosts[0].name]), llm._engine)

    async def load(*urls, **more):
        body = protocol.parse({"messages": [user(*urls)], **more}, protocol.TokenizeChatRequest)
        with loader.memory.lease() as lease:
            return await loader.load(body, lease)

    decode, decoded = images.decode, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "decode", lambda data: decoded.append(data) or decode(data))
        yield SimpleNamespace(loader=loader, load=load, decoded=decoded)
    assert loader.memory.used == 0


def test_limits_come_before_decoding(loading, hosts, monkeypatch):
    def refusal(*urls):
        with pytest.raises(ApiError) as error:
            asyncio.run(loading.load(*urls))
        return error.value.status, str(error.value)

    assert "too long" in refusal(*[data_url(CAT)] * 6)[1]
    assert "damaged" in refusal(data_url(CAT), data_url(b"text"))[1]
    monkeypatch.setattr(media_loader, "MOST_MEDIA_BYTES", len(CAT) + 1)
    assert "bytes" in refusal(data_url(DOG), f"http://{hosts[0].name}/cat")[1]
    loading.loader.memory = MediaMemory(10**6)  # Its patches take 2.5 MB.
    assert refusal(data_url(CAT))[0] == 400
    loading.loader.memory = MediaMemory(3 * 10**6)
    with loading.loader.memory.lease() as other:
        other.add(10**6)
        assert refusal(data_url(CAT))[0] == 429
    assert loading.decoded == []


def test_a_file_is_decoded_once_for_each_salt(loading):
    loading.loader._cache.capacity = loading.loader._processor.bytes_for(118)
    for data, salt in (CAT, None), (DOG, None), (CAT, None), (DOG, "a"), (CAT, None), (DOG, None):
        asyncio.run(loading.load(data_url(data), cache_salt=salt))
    assert loading.decoded == [CAT, DOG, DOG, DOG]


def test_decoding_leaves_the_event_loop_free(loading, monkeypatch):
    decode, has_begun, may_end = images.decode, threading.Event(), threading.Event()

    def slow(data):
        if data == CAT:
            has_begun.set()
            assert may_end.wait(60)
        return decode(data)

    async def both():
        first = asyncio.create_task(loading.load(data_url(CAT)))
        await asyncio.to_thread(has_begun.wait, 60)
        await loading.load(data_url(DOG))
        may_end.set()
        await first

    monkeypatch.setattr(images, "decode", slow)
    asyncio.run(both())
    assert loading.decoded == [DOG, CAT]
