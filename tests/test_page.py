"""The page at `/`, in Chromium."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import imaging
import pooled
import toy
from harness import CHAT, MESSAGES, SMOL, until

MARKUP = '<img src=x onerror="document.title=1"></script><b>&amp; \\ "}'
FIGURES = (
    "Object.fromEntries([...document.querySelectorAll('[data-figure]')].map(b => [b.dataset.figure, b.textContent]))"
)
# These replace the page's clock with the mock's, so that every figure is exact on any machine.
CLOCK = "let mockTime = 0; performance.now = () => mockTime;"
CLOCK_OF_POLLS = """{
    const real = fetch;
    fetch = async (...request) => {
        const response = await real(...request).catch((error) => {
            mockTime += 2000;
            throw error;
        });
        mockTime = Number(response.headers.get("x-time") ?? mockTime);
        return response;
    };
}"""
CLOCK_OF_CHUNKS = """{
    const real = JSON.parse;
    JSON.parse = (text) => {
        const value = real(text);
        mockTime = value?.time ?? mockTime;
        return value;
    };
}"""


def say(page, text):
    page.wait("!document.getElementById('send').disabled")
    page.type("#draft", text)
    page.press_enter()


def reply(page):
    """The speed of the last reply, once it has ended."""
    return page.wait("document.querySelector('.assistant:last-child:not([aria-busy]) .speed')?.textContent")


def letters(text):
    """What Markdown leaves of any text."""
    return re.sub(r"[^a-zA-Z]", "", text)


def choose(page, select, value):
    page.eval(f"(s => {{ s.value = {json.dumps(value)}; s.onchange?.() }})(document.getElementById('{select}'))")


def test_it_chats_with_a_real_model_and_charts_the_work(launch, visit):
    greedy = ["--override-generation-config", '{"temperature": 0, "max_new_tokens": 24}']
    server = launch("serve", SMOL, "--port", 0, *greedy).ready()
    page = visit(server.url)
    page.wait("document.querySelector('[data-figure=generation]').textContent != '–'")
    say(page, MESSAGES[0]["content"])
    assert re.search(r"first token in [\d.]+ m?s · 24 tokens · reached the length limit$", reply(page))
    assert letters(page.texts(".content")[0]) == letters(server.text(CHAT, max_tokens=24))
    page.wait("parseFloat(document.querySelector('[data-figure=firstToken]').textContent) > 0")
    assert page.texts("#status, #models .state") == ["Live", "Ready"]
    assert all(url.startswith((server.url, "data:")) for url in page.requests())
    assert page.problems() == []


def test_images_are_pasted_or_dropped_into_the_chat(launch, visit):
    greedy = ["--override-generation-config", '{"temperature": 0, "max_new_tokens": 12}']
    server = launch("serve", imaging.FOLDER / "qwen3-vl", "--port", 0, *greedy).ready()
    page = visit(server.url)

    def attach(kind, file, count):
        event = "ClipboardEvent('paste', {clipboardData" if kind == "paste" else "DragEvent('drop', {dataTransfer"
        page.eval(f"""{{
            const files = new DataTransfer();
            files.items.add(new File([new Uint8Array({list(file)})], {json.dumps(MARKUP)}, {{type: 'image/png'}}));
            draft.dispatchEvent(new {event}: files, bubbles: true, cancelable: true}}));
        }}""")
        page.wait(f"attachments.children.length == {count}")

    files = [imaging.flat("red"), imaging.flat("blue")]
    attach("paste", b"%PDF-1.7", 1)
    say(page, "Compare.")
    page.wait("document.querySelector('#messages .error')?.textContent.includes('application/pdf')")
    page.wait("attachments.children.length == 1")
    page.click("#attachments button")
    attach("paste", files[0], 1)
    attach("drop", files[1], 2)
    page.click("#send")
    right = server.text(CHAT, messages=imaging.chat([*files, "Compare."]))
    until(lambda: letters(page.texts(".content")[-1]) == letters(right) != "")
    assert page.eval("[...document.querySelectorAll('.user:nth-of-type(2) img')].map((one) => one.naturalWidth)") == [
        64,
        64,
    ]
    assert page.eval("attachments.children.length") == 0


def test_it_asks_for_the_key_and_works_under_a_root_path(serve, visit):
    server = serve("--api-key", "clé-secrète", "--root-path", "/llm", "--served-model-name", MARKUP)
    page = visit(server.url + "/llm/")
    for key, message in [("wrong", "needs its API key"), ("clé-secrète", "refused that key")]:
        page.wait(f"!unlock.hidden && unlock.textContent.includes('{message}')")
        assert page.texts("#models .name") == []
        page.type("#key", key)
        page.press_enter()
    until(lambda: MARKUP in page.texts("#models .name"))
    page.visit(server.url + "/llm")
    until(lambda: MARKUP in page.texts("#models .name"))
    assert page.eval("unlock.hidden && !document.querySelector('img') && localStorage.length == 0")
    assert all(url.startswith((server.url + "/llm", "data:")) and "secr" not in url for url in page.requests())


def test_only_a_message_wakes_a_parked_model(launch, toy_folder, visit):
    shared = ["--load-format", "dummy", "--standby-after", 0.05, "--override-generation-config.max_new_tokens", 4]
    models = [word for name in "ab" for word in ["--with-model", toy_folder, "--served-model-name", name]]
    server = launch("serve", *shared, *models, "--port", 0).ready()
    page = visit(server.url)
    until(lambda: page.texts("#models .state") == ["Standby", "Standby"])
    choose(page, "model", page.wait("model.options[1]?.value"))
    say(page, "Hello")
    assert reply(page) and page.texts(".assistant .error") == []
    until(lambda: "Resuming" in page.texts("#models details")[1])
    histories = [model["history"] for model in server.http.get("/model_states").json()["models"]]
    assert [[change["state"] for change in history].count("Resuming") for history in histories] == [0, 1]


def test_it_follows_a_restart_and_keeps_the_conversation(serve, visit):
    brief = ["--override-generation-config.max_new_tokens", 4]
    server = serve("--api-key", "secret")
    page = visit(server.url)
    page.wait("!unlock.hidden")
    for name in ["first", "second"]:
        server.process.kill()
        server.exit_status()
        server = serve("--port", server.port, "--served-model-name", name, *brief)
        page.wait(f"unlock.hidden && model.value == '{name}'")
        say(page, f"Hello, {name}")
        reply(page)
    said = page.texts("#messages p")
    page.visit(server.url)
    assert page.texts("#messages p") == said and page.texts(".author") == ["first", "second"]
    page.click("#clear")
    page.visit(server.url)
    assert page.texts("#messages p") == []


def test_it_offers_what_can_chat_and_explains_a_sleep_and_a_full_context(launch, toy_folder, visit):
    generator = [toy_folder, "--load-format", "dummy", "--served-model-name", "toy", "--max-model-len", 60]
    models = ["--with-model", pooled.MODELS / "mpnet-mean", "--with-model", *generator, "--enable-sleep-mode"]
    server = launch("serve", "--port", 0, *models, "--masked-token-ids", toy.token("<end>")).ready()
    server.text(model="toy")
    page = visit(server.url)
    until(lambda: page.texts("#model option") == ["toy"])
    page.eval("document.querySelectorAll('#models summary')[1].focus()")
    server.answer("/sleep?model=toy")
    page.wait(
        "document.activeElement.textContent.includes('asleep until') && document.activeElement.matches('summary')"
    )
    say(page, "Hello")
    until(lambda: "put to sleep" in page.texts(".speed")[0])
    server.answer("/wake_up?model=toy")
    reply(page)
    say(page, "More")
    until(lambda: ["filled the model's context" in error for error in page.texts(".assistant .error")] == [True] * 2)


def test_the_prompt_chart_moves_during_a_prefill(serve, visit):
    server = serve("--isa", "portable")
    page = visit(server.url)
    page.wait("!send.disabled")
    page.eval("draft.value = 'x'.repeat(390000); send.click()")
    page.wait("parseFloat(document.querySelector('[data-figure=prompt]').textContent) > 0")
    assert re.fullmatch(r"Reading the prompt: [\d,]+ of 390,018 tokens", page.texts(".speed")[0])


class Mock(ThreadingHTTPServer):
    """Serves the binary's page, over two models that work at known rates, one of them on two engines."""

    def __init__(self, page):
        super().__init__(("127.0.0.1", 0), Handler)
        self.page, self.url = page, f"http://127.0.0.1:{self.server_port}"
        self.seconds, self.asked, self.hung_up = 0, [], threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def metrics(self):
        self.seconds += 2
        rates = {
            "generation_tokens_total": 20,
            "iteration_tokens_total_sum": 80,
            "prefix_cache_queries_total": 100,
            "prefix_cache_hits_total": 40,
            "time_to_first_token_seconds_sum": 0.5,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_sum": 0.6,
            "inter_token_latency_seconds_count": 20,
        }
        gauges = {"num_requests_running": 2, "num_requests_waiting": 1, "kv_cache_usage_perc": 0.125}
        series = {name: rate * self.seconds for name, rate in rates.items()} | gauges
        return "".join(
            f'vllm:{name}{{engine="{scale}",model_name={json.dumps(model)}}} {value * scale}\n'
            for model, scale in [(MARKUP, 1), ("big", 2), ("big", 1)]
            for name, value in series.items()
        )

    def states(self):
        history = [{"state": "Failed", "time": 1.7e9, "reason": MARKUP}]
        failed = {"id": MARKUP, "state": "Failed", "error": MARKUP, "history": history}
        parked = {"id": "big", "state": "Standby", "pinned": True, "memory_bytes": 3 << 29, "history": []}
        models = [model | {"names": [model["id"]], "tasks": ["generate"]} for model in [parked, failed]]
        return {"memory_budget_bytes": 8 << 30, "memory_reserved_bytes": 3 << 29, "models": models}


class Handler(BaseHTTPRequestHandler):
    def begin(self, status, text="", headers=None):
        self.send_response(status)
        for header in (headers or {}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        mock = self.server
        if self.path == "/":
            kept = {name: mock.page.headers[name] for name in ["content-type", "content-security-policy"]}
            return self.begin(200, mock.page.text, kept)
        if self.path == "/metrics":
            return self.begin(200, mock.metrics(), {"x-time": 1000 * mock.seconds})
        self.begin(200, json.dumps(mock.states() if self.path == "/model_states" else {"version": "1"}))

    def do_POST(self):
        """By the chunks' own times: after 0.5 s, 40 tokens a second in chunks of two."""
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.asked.append(body)
        order = body["messages"][-1]["content"]
        if order == "refuse":
            return self.begin(400, json.dumps({"error": {"message": MARKUP}}))
        self.begin(200)
        if order.startswith("say "):
            chunk = {"choices": [{"delta": {"content": order[4:]}}]}
            return self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())
        try:
            for at in range({"break": 1, "endless": 9999}.get(order, 21)):
                time.sleep(0.05 if order == "endless" else 0)
                delta = {"content": MARKUP} if at != 1 else {"reasoning": MARKUP}
                chunk = {
                    "choices": [{"delta": delta}],
                    "usage": {"completion_tokens": 2 * at + 2},
                    "time": 500 + 50 * at,
                }
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            self.wfile.write(b"" if order == "break" else b"data: [DONE]\n\n")
        except ConnectionError:
            self.server.hung_up.set()

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(serve):
    with Mock(serve().http.get("/")) as mock:
        yield mock
        mock.shutdown()


def test_its_figures_are_right_and_it_only_watches(mock, visit):
    page = visit(mock.url, preload=CLOCK + CLOCK_OF_POLLS)

    def shows(**expected):
        figures = {name: float(text.replace("–", "nan")) for name, text in page.eval(FIGURES).items()}
        return figures == expected | {"hitRate": 40, "firstToken": 250, "tokenGap": 30}

    until(lambda: shows(generation=80, prompt=240, running=8, waiting=4, cacheUsage=25))
    page.wait("document.querySelector('.curve').getBBox().width > 0")
    choose(page, "scope", MARKUP)
    choose(page, "span", "600")
    until(lambda: shows(generation=20, prompt=60, running=2, waiting=1, cacheUsage=12.5))
    choose(page, "span", "120")
    assert page.texts("#models .state") == ["Standby", "Failed"]
    assert page.texts("#memory") == ["1.5 GiB of 8 GiB reserved"]
    assert page.texts("#models .error") == [MARKUP] and page.texts("#models li")[0].endswith(MARKUP)
    assert {url.removeprefix(mock.url) for url in page.requests() if not url.startswith("data:")} == {
        "/",
        "/metrics",
        "/model_states",
        "/version",
    }
    assert page.problems() == []

    mock.shutdown()
    mock.server_close()
    until(lambda: page.texts("#status") == ["Unreachable"])
    assert page.eval(FIGURES)["generation"] == "–"


def test_a_reply_stays_text_and_its_speed_is_right(mock, visit):
    # No time passes between polls, so they must have no counters.
    mock.metrics = lambda: ""
    page = visit(mock.url, width=390, dark=True, preload=CLOCK + CLOCK_OF_CHUNKS)
    say(page, MARKUP)
    assert reply(page) == "40 tokens/s · first token in 500 ms · 42 tokens"
    assert page.texts(".user, .reasoning, .content") == [MARKUP, MARKUP, MARKUP * 20]
    assert page.eval("document.querySelector('.assistant details').open") is False
    assert page.eval("[document.title, document.querySelector('img')]") == ["Tokenmill", None]
    assert page.eval("document.documentElement.scrollWidth") == 390
    assert page.problems() == []


def test_a_reply_can_be_stopped_and_a_failure_loses_nothing(mock, visit):
    page = visit(mock.url)
    say(page, "break")
    reply(page)
    assert page.texts(".content, .assistant .error") == [MARKUP, "The connection closed before the reply ended."]

    choose(page, "model", MARKUP)
    say(page, "endless")
    until(lambda: page.texts(".content")[1])
    page.click("#send")
    assert reply(page).endswith("stopped")
    until(mock.hung_up.is_set)
    assert [body["model"] for body in mock.asked] == ["big", MARKUP]
    assert [turn["content"] for turn in mock.asked[1]["messages"]] == ["break", MARKUP, "endless"]

    say(page, "refuse")
    until(lambda: page.texts(".assistant .error")[1:] == [MARKUP])
    assert page.eval("draft.value") == "refuse"


def test_a_double_click_sends_once(mock, visit):
    page = visit(mock.url)
    page.wait("!send.disabled")
    page.type("#draft", "endless")
    page.click("#send", times=2)
    until(lambda: page.texts(".content")[0].count(MARKUP) > 3)
    assert page.texts("#send") == ["Stop"] and len(mock.asked) == 1


def test_markdown_is_rendered_and_nothing_in_it_runs_or_loads(mock, visit):
    link = '<a href="https://a.example/b" title="https://a.example/b" target="_blank" rel="noreferrer">'
    rendered = {
        "# A *b*": "<h3>A <em>b</em></h3>",
        "**a *b*** `**<i>` snake_case_name 2 * 3 * 4": "<p><strong>a <em>b</em></strong> <code>**&lt;i&gt;</code> "
        "snake_case_name 2 * 3 * 4</p>",
        "```py\nif a:\n\n    # b\n```\nc": '<pre data-language="py"><code>if a:\n\n    # b</code></pre><p>c</p>',
        "3. a\n   - b\n\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
        "a | b\n--|--\n1 | 2": "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>2</td></tr></table>",
        "- a\n  ```\nx\n  ```\n\\[y\\]": '<ul><li><p>a</p><pre data-language=""><code>x</code></pre>'
        "</li></ul><p>\\[y\\]</p>",
        "> a\n\n---": "<blockquote><p>a</p></blockquote><hr>",
        "![a](https://a.example/b) [c](javascript:alert(1))": f"<p>{link}a</a> [c](javascript:alert(1))</p>",
        "<script>alert(1)</script>": "<p>&lt;script&gt;alert(1)&lt;/script&gt;</p>",
    }
    page = visit(mock.url)

    def html_of(text):
        say(page, f"say {text}")
        page.wait("send.textContent == 'Send'")
        html = page.eval("document.querySelector('.assistant:last-child .content').innerHTML")
        return re.sub(' (dir|tabindex)="\\w+"', "", html)

    assert {text: html_of(text) for text in rendered} == rendered
    assert all(html_of(text * 20_000) for text in [">", "- ", "*a ", "`", "[a]("])
    assert page.problems() == [] and not [url for url in page.requests() if "example" in url]
