"""Images in each API, their caches, their flags and their refusals."""

import http.server
import io
import json
import resource
import shutil
import threading
import time
import zlib
from contextlib import ExitStack, closing

import numpy as np
import pytest
from PIL import Image

from harness import CHAT, Server, failure, run, until
from imaging import FOLDER, chat, data_url, flat, part, url_of

MODEL = FOLDER / "qwen3-vl"
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
TURN = ["What is ", "small", "?"]


@pytest.fixture(scope="module")
def server():
    with Server("serve", MODEL, "--port", 0, "--enable-prompt-tokens-details", "--enable-scale-out") as server:
        yield server.ready()


@pytest.fixture
def start(launch):
    return lambda *flags, model=MODEL, env=None: launch("serve", model, "--port", 0, *flags, env=env).ready()


@pytest.fixture
def host():
    """Serves each request with a function of its handler, on loopback."""

    def start(respond):
        handler = type("Handler", (http.server.BaseHTTPRequestHandler,), {"do_GET": respond})
        host = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        stack.callback(host.shutdown)
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        return f"http://127.0.0.1:{host.server_port}/"

    with ExitStack() as stack:
        yield start


def logprobs(server, messages, **fields):
    entries = server.choice(CHAT, messages=messages, logprobs=True, ignore_eos=True, **fields)["logprobs"]["content"]
    return [entry["logprob"] for entry in entries]


def refusal(server, *parts, **fields):
    return server.refusal(CHAT, messages=chat(parts), **fields)["message"]


def prompt_of(server, messages):
    tokens = server.answer("/tokenize", messages=messages)["tokens"]
    return server.answer("/detokenize", tokens=tokens)["prompt"]


def anthropic_image(file):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data_url(file)[22:]}}


def test_every_api_gives_the_same_answer(server, make_llm, tmp_path):
    file, greedy = (FOLDER / "small.png").read_bytes(), {"model": str(MODEL), "temperature": 0}
    client = server.openai()
    answer = client.chat.completions.create(messages=chat(TURN), max_tokens=12, **greedy)
    right, tokens = answer.choices[0].message.content, answer.usage.prompt_tokens
    assert right != server.text(CHAT, messages=chat(["What is ", flat("red", (41, 29)), "?"]))

    texts = [{"type": "input_text", "text": text} for text in TURN[::2]]
    content = [texts[0], {"type": "input_image", "image_url": url_of("small"), "detail": "auto"}, texts[1]]
    response = client.responses.create(input=[{"role": "user", "content": content}], max_output_tokens=12, **greedy)
    assert (response.output_text, response.usage.input_tokens) == (right, tokens)

    messages = [{"role": "user", "content": [part(TURN[0]), anthropic_image(file), part(TURN[2])]}]
    assert server.answer("/v1/messages", messages=messages, max_tokens=12, **greedy)["content"][0]["text"] == right
    assert server.anthropic().messages.count_tokens(model=str(MODEL), messages=messages).input_tokens == tokens
    assert server.answer("/tokenize", messages=chat(TURN))["count"] == tokens

    body = {"messages": chat([TURN[0], "file:small.png", TURN[2]]), "max_tokens": 12, "temperature": 0}
    (tmp_path / "in.jsonl").write_text(json.dumps({"custom_id": "a", "url": CHAT, "body": body}))
    done = run(
        "run-batch", "--model", MODEL, "-i", tmp_path / "in.jsonl", "-o", "-", "--allowed-local-media-path", FOLDER
    )
    assert json.loads(done.stdout)["response"]["body"]["choices"][0]["message"]["content"] == right


def test_python_takes_images_as_programs_have_them(server, make_llm):
    from tokenmill import SamplingParams

    llm, params = make_llm(MODEL, load_format="auto"), SamplingParams(temperature=0, max_tokens=12)
    right, image = server.ids(CHAT, messages=chat(TURN)), Image.open(FOLDER / "small.png")
    parts = [part("small"), {"type": "image_pil", "image_pil": image}, {"type": "image", "image": image}]
    chats = [[{"role": "user", "content": [part(TURN[0]), middle, part(TURN[2])]}] for middle in parts]
    text = llm.get_tokenizer().apply_chat_template(chats[0], tokenize=False, add_generation_prompt=True)
    assert f"What is {MARKER}?" in text
    forms = [
        image,
        [image],
        np.asarray(image),
        np.asarray(image).transpose(2, 0, 1),
        (FOLDER / "small.png").read_bytes(),
    ]
    prompts = [{"prompt": text, "multi_modal_data": {"image": form}} for form in forms]
    prompts.append({"prompt_token_ids": server.tokenize(text), "multi_modal_data": {"image": image}})
    outputs = llm.chat(chats, params, use_tqdm=False) + llm.generate(prompts, params, use_tqdm=False)
    assert [output.outputs[0].token_ids for output in outputs] == [right] * 9

    (smaller,) = llm.generate(prompts[0], params, use_tqdm=False, mm_processor_kwargs={"min_pixels": 1024})
    assert len(smaller.prompt_token_ids) < len(outputs[0].prompt_token_ids)
    for cause, data in [("once for each of its 2", {"image": [image, image]}), ("video", {"video": [image]})]:
        with pytest.raises(ValueError, match=cause):
            llm.generate({"prompt": text, "multi_modal_data": data})


def test_a_tools_image_is_seen_and_a_bad_one_ends_no_session(server):
    def answer(block):
        call = {"type": "tool_use", "id": "a", "name": "shoot", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [part("Here:"), block]}
        turns = [("user", "Go."), ("assistant", [call]), ("user", [result])]
        messages = [{"role": role, "content": content} for role, content in turns]
        return server.answer("/v1/messages", messages=messages, max_tokens=12, temperature=0)["content"]

    before = server.metric("mm_cache_queries_total")
    assert answer(anthropic_image(flat("red"))) != answer(anthropic_image(flat("blue")))
    assert answer(anthropic_image(flat("red")[:-30])) and answer(anthropic_image(b"%PDF-1.7"))
    output = {
        "type": "function_call_output",
        "call_id": "a",
        "output": [{"type": "input_image", "image_url": url_of("small")}],
    }
    call = {"type": "function_call", "call_id": "a", "name": "shoot", "arguments": "{}"}
    server.answer("/v1/responses", input=[{"role": "user", "content": "Go."}, call, output], max_output_tokens=2)
    assert server.metric("mm_cache_queries_total") == before + 3


def test_an_image_keeps_its_place_in_any_role_and_template_and_a_users_marker_stays_text(server, start):
    messages = [{"role": "system", "content": [part("small")]}, *chat([f"A {MARKER} B", "wide", "C"])]
    images = [f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in (70, 140)]
    assert f"system\n{images[0]}<|end|><|turn|>user\nA {MARKER} B{images[1]}C<|end|>" in prompt_of(server, messages)
    only_text = (
        "{% for m in messages %}{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}{% endfor %}"
    )
    assert prompt_of(start("--chat-template", only_text), messages) == f"{images[0]}A {MARKER} B{images[1]}C"


def test_the_caches_know_images_by_their_content(start):
    server = start("--enable-prompt-tokens-details", "--enable-sleep-mode", env={"VLLM_SERVER_DEV_MODE": "1"})

    def ask(*turns, **fields):
        """The tokens that were cached, and the images that were encoded."""
        counts = [server.metric(f"mm_cache_{name}_total") for name in ("queries", "hits")]
        usage = server.answer(CHAT, messages=chat(*turns), **fields)["usage"]
        queries, hits = (
            server.metric(f"mm_cache_{name}_total") - old for name, old in zip(("queries", "hits"), counts, strict=True)
        )
        return usage["prompt_tokens_details"]["cached_tokens"], queries - hits

    red, blue = flat("red"), flat("blue")
    assert ask([red, "What?"]) == (0, 1)
    assert ask([blue, "What?"]) == (0, 1)
    assert ask([red, "What?"], ["That."], [blue, red, "And now?"]) == (80, 0)
    assert ask([red, "What?"], cache_salt="other") == (0, 1)
    before = logprobs(server, chat([red, "What?"]))
    for route in "/sleep", "/wake_up":
        assert server.http.post(route).status_code == 200
    assert ask([red, "What?"]) == (0, 1)
    assert logprobs(server, chat([red, "What?"])) == before


def test_a_photo_that_exif_turns_is_the_upright_one(server):
    upright, file, exif = Image.open(FOLDER / "tall.png"), io.BytesIO(), Image.Exif()
    exif[274] = 6
    upright.rotate(90, expand=True).save(file, "WEBP", lossless=True, exif=exif)
    assert logprobs(server, chat([file.getvalue()])) == logprobs(server, chat(["tall"]))


def test_bad_images_are_refused_by_name(server):
    header = b"IHDR" + (60_000).to_bytes(4) * 2 + b"\x08\x02\0\0\0"
    bomb = flat("red")[:12] + header + zlib.crc32(header).to_bytes(4) + flat("red")[33:]
    peak = server.memory_bytes("VmHWM")
    for item, cause in [
        (bomb, "image 2: it is 60000x60000"),
        (flat("red", kind="TIFF"), "it is image/tiff"),
        (flat("red", kind="JPEG")[:-20], "image 2: it is cut off"),
        (flat("red")[:-30], "it is damaged"),
        (flat("red", (603, 3)), "more than 200 times"),
        (flat("red", (4000, 4000)), "maximum context length is 4096"),
        ("data:image/png;base64,!", "not valid base64"),
        ("file:small.png", "need --allowed-local-media-path"),
        (f"{server.url}/health", "not a public address"),
    ]:
        assert cause in refusal(server, "small", item)
    assert server.memory_bytes("VmHWM") < peak + (40 << 20)
    for kind in "video_url", "input_audio", "image_embeds":
        messages = [{"role": "user", "content": [{"type": kind, kind: {"url": url_of("small")}}]}]
        assert f"`{kind}` content is not supported" in server.refusal(CHAT, messages=messages)["message"]
    assert "cut an image" in refusal(server, "small", truncate_prompt_tokens=30)
    assert server.ids(CHAT, messages=chat(["small", "A long enough text."]), truncate_prompt_tokens=20)
    assert "--trust-request-mm-kwargs" in refusal(server, "small", mm_processor_kwargs={"max_pixels": 9999})
    assert "cannot express images" in server.refusal(f"{CHAT}/render", messages=chat(TURN))["message"]


def test_flags_limit_and_size_the_images(start, serve):
    limited = start("--limit-mm-per-prompt.image", 1, "--mm-processor-kwargs", '{"max_pixels": 4096, "fps": 2}')
    assert prompt_of(limited, chat(["square"])).count("<|image_pad|>") == 4
    assert "At most 1 image(s)" in refusal(limited, "small", "small")
    for flags in ["--language-model-only"], ["--limit-mm-per-prompt", "image=0,video=0"]:
        assert flags[0] in refusal(start(*flags), "small")
    assert "takes no images: it has no vision tower" in refusal(serve(), "small")
    assert "`max_soft_tokens` is not a setting" in failure(MODEL, "--mm-processor-kwargs", '{"max_soft_tokens": 70}')
    assert "and not `max_pixels`" in failure(MODEL, "--mm-processor-kwargs", '{"size": {"max_pixels": 4096}}')


def test_a_gguf_model_takes_the_mmproj_file_that_fits_it(start, tmp_path):
    model, tokenizer = shutil.copy(MODEL / "gguf/model.gguf", tmp_path), ["--tokenizer", MODEL]
    other = shutil.copy(FOLDER / "gemma3/gguf/mmproj-model.gguf", tmp_path / "mmproj-other.gguf")
    assert "no mmproj file" in refusal(start(*tokenizer, model=model), "small")
    assert "is not for a `qwen3vl` model" in failure(model, *tokenizer, "--mmproj", other)
    named = start(*tokenizer, "--mmproj", MODEL / "gguf/mmproj-model.gguf", model=model)
    shutil.copy(MODEL / "gguf/mmproj-model.gguf", tmp_path / "model.mmproj-f16.gguf")
    assert logprobs(start(*tokenizer, model=tmp_path), chat(TURN)) == logprobs(named, chat(TURN))


def test_a_tower_that_cannot_be_used_leaves_the_text(start):
    server = start("--hf-overrides", '{"vision_config": {"intermediate_size": 8}}')
    assert "takes no images" in server.log and "has the shape" in refusal(server, "small")
    assert server.ids(CHAT)


def test_downloads_are_bounded_and_hold_up_no_other_request(start, host):
    def respond(request):
        request.send_response(200)
        request.end_headers()
        try:
            if request.path == "/small":
                request.wfile.write((FOLDER / "small.png").read_bytes())
            while request.path == "/endless":
                request.wfile.write(bytes(1 << 20))
            while request.path == "/slow":
                slow.set()
                request.wfile.write(b"a")
                time.sleep(0.05)
        except ConnectionError:
            pass

    url, slow = host(respond), threading.Event()
    patient = start("--allowed-media-domains", "127.0.0.1", env={"VLLM_IMAGE_FETCH_TIMEOUT": "600"})
    assert logprobs(patient, chat([url + "small"])) == logprobs(patient, chat(["small"]))
    assert "more than the 32 MiB" in refusal(patient, url + "endless")
    stuck = [patient.send(CHAT, messages=chat([url + "slow"])) for _ in range(70)]
    until(slow.is_set)
    assert patient.ids(CHAT, messages=chat(TURN))
    for connection in stuck:
        connection.close()
    hasty = start("--allowed-media-domains", "127.0.0.1", env={"VLLM_IMAGE_FETCH_TIMEOUT": "1"})
    assert "did not arrive within" in hasty.post(CHAT, messages=chat([url + "slow"])).text


def test_an_image_that_finds_no_memory_for_the_tower_may_be_sent_again(start):
    server = start(env={"VLLM_SERVER_DEV_MODE": "1"})
    server.answer("/pause?mode=keep")
    with closing(server.send(CHAT, messages=chat(TURN), max_tokens=1)) as held:
        until(lambda: server.metric("num_requests_waiting") == 1)
        # This much is for the image's thread. The budget keeps more than that back.
        tight = (server.memory_bytes("VmData") + (16 << 20), resource.RLIM_INFINITY)
        usual = resource.prlimit(server.process.pid, resource.RLIMIT_DATA, tight)
        # A measurement of free memory is used for 50 ms.
        time.sleep(0.1)
        server.answer("/resume")
        reply = held.getresponse()
        assert reply.status == 503 and "cannot load the vision tower: not enough memory" in reply.read().decode()
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, usual)
    assert server.post(CHAT, messages=chat(TURN), max_tokens=1).status_code == 200
