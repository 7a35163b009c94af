"""Whisper, against what Transformers gave for the same clips (`scripts/record_speech.py`)."""

import base64
import functools
import http.server
import json
import re
import threading
import zlib
from pathlib import Path

import openai
import pytest

import whispers
from harness import BINARY, Server, at_once, chunks_of, run, until
from whispers import WHISPER, silence

TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
SPEECH = Path(__file__).parent / "speech"
CLIPS = Path(__file__).parents[1] / "crates/audio/clips"
EXPECTED = json.loads((SPEECH / "expected.json").read_text())
TIMED = {"response_format": "verbose_json", "timestamp_granularities": ("word", "segment")}


def recording(case):
    return b"".join((SPEECH / f"{name}.mp3").read_bytes() for name in EXPECTED[case]["clips"])


def words(case):
    return EXPECTED[case]["text"].strip()


def upload(server, file, route=TRANSCRIPTIONS, **fields):
    return server.http.post(route, files={"file": ("clip", file)}, data=fields)


@pytest.fixture(scope="module")
def whisper():
    limits = {"VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": "1", "VLLM_MAX_AUDIO_DECODE_DURATION_S": "60"}
    with Server("serve", WHISPER, "--port", 0, env=limits | {"VLLM_SERVER_DEV_MODE": "1"}) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def transcribe(whisper):
    """Through the real client. Each request is made once."""
    create = whisper.openai().audio.transcriptions.create
    return functools.cache(lambda case, **fields: create(model=WHISPER, file=("a.mp3", recording(case)), **fields))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return whispers.small(tmp_path_factory.mktemp("small-whisper"))


def test_the_words_are_those_of_transformers(whisper, transcribe):
    plain = transcribe("plain")
    assert (plain.text, plain.usage.type, plain.usage.seconds) == (words("plain"), "duration", 6)
    prompted = transcribe("prompted", prompt=EXPECTED["prompted"]["prompt"], language="en-GB", response_format="text")
    assert prompted == words("prompted") + "\n" != words("plain") + "\n"
    translated = whisper.openai().audio.translations.create(model=WHISPER, file=recording("translated"))
    assert translated.text == words("translated")


@pytest.mark.parametrize("case", ["timed", "spanish", "long"])
def test_languages_segments_and_word_times_are_those_of_transformers(transcribe, case):
    found, expected = transcribe(case, **TIMED), EXPECTED[case]
    assert (found.text, found.language, found.duration) == (words(case), expected["language"], expected["duration"])
    assert [segment.id for segment in found.segments] == list(range(len(expected["segments"])))
    assert "".join(segment.text for segment in found.segments) == expected["text"]
    token_ends = []
    for segment, recorded in zip(found.segments, expected["segments"], strict=True):
        assert (segment.start, segment.end) == (recorded["start"], min(recorded["end"], found.duration))
        # Transformers also keeps the start of a segment that the window broke off.
        assert segment.tokens == recorded["tokens"][: len(segment.tokens)]
        token_ends += [min(max(end, segment.start), segment.end) for end in recorded["token_ends"]]
    assert found.segments[0].avg_logprob == pytest.approx(expected["avg_logprob"], abs=0.005)
    assert found.segments[0].no_speech_prob == pytest.approx(expected["no_speech_prob"], abs=0.002)
    last = [segment for segment in found.segments if segment.seek == found.segments[-1].seek]
    assert (last != found.segments) == (case == "long")
    text = "".join(segment.text for segment in last).strip().encode()
    assert last[0].compression_ratio == pytest.approx(len(text) / len(zlib.compress(text)), rel=0.1)

    assert [word.word for word in found.words] == words(case).split()
    times = [time for word in found.words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert sum(time in token_ends for time in times) >= 0.95 * len(times)


def test_subtitles_have_the_segments(transcribe):
    segments = transcribe("timed", **TIMED).segments
    cues = [f"00:00:{s.start:06.3f} --> 00:00:{s.end:06.3f}\n{s.text.strip()}\n\n" for s in segments]
    assert transcribe("timed", response_format="vtt") == "WEBVTT\n\n" + "".join(cues)
    numbered = [f"{number}\n{cue.replace('.', ',', 2)}" for number, cue in enumerate(cues, 1)]
    assert transcribe("timed", response_format="srt") == "".join(numbered)


def test_a_transcript_has_the_same_bits_alone_and_in_a_batch(whisper, transcribe):
    cases = ["timed", "spanish", "long"]
    alone = [transcribe(case, **TIMED) for case in cases]
    whisper.answer("/pause?mode=keep")

    def release():
        whisper.wait_for(running=0, waiting=len(cases))
        whisper.answer("/resume")

    *together, _ = at_once([*(functools.partial(transcribe.__wrapped__, case, **TIMED) for case in cases), release])
    assert together == alone


@pytest.mark.parametrize(
    ("file", "fields", "param", "cause"),
    [
        (b"", {}, "file", "is empty"),
        (b"Minutes of the meeting", {}, "file", "not audio"),
        (recording("plain")[:9001], {}, "file", "cut off"),
        (silence(2)[:-10], {}, "file", "cut off: the file has 4034 bytes and needs at least 4044"),
        (silence(61), {}, "file", "limit of 60 seconds.*VLLM_MAX_AUDIO_DECODE_DURATION_S"),
        (bytes(2**20 + 1), {}, "file", "limit of 1 MiB.*VLLM_MAX_AUDIO_CLIP_FILESIZE_MB"),
        (silence(1), {"language": "klingon"}, "language", "It knows en, zh"),
        (silence(1), {"prompt": "a <|endoftext|>"}, "prompt", "special token"),
        (silence(1), {"temperature": "-1"}, "temperature", "non-negative"),
        (silence(1), {"temperature": "warm"}, "body.temperature", "a number"),
        (silence(1), {"response_format": "diarized_json"}, "body.response_format", "`verbose_json`, `srt`"),
        (silence(1), {"timestamp_granularities[]": "word"}, "timestamp_granularities", "verbose_json"),
        (silence(1), {"response_format": "srt", "stream": "true"}, "stream", "json and text"),
        (silence(1), {"to_language": "fr"}, "to_language", "only into English"),
        (silence(1), {"include[]": "logprobs"}, "include", "not supported"),
        (silence(1), {"use_beam_search": "true"}, "use_beam_search", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(whisper, file, fields, param, cause):
    response = upload(whisper, file, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert re.search(cause, response.json()["error"]["message"])


def test_a_body_must_be_a_whole_form_with_a_file(whisper):
    assert "multipart/form-data" in whisper.post(TRANSCRIPTIONS, file_url="file:///etc/hostname").text
    assert "body.file: it is missing" in whisper.http.post(TRANSCRIPTIONS, files={"audio": b"1"}).text
    form = {"content": b"--a\r\nContent-Disposition: form-data; name=file\r\n\r\nRIFF"}
    cut = whisper.http.post(TRANSCRIPTIONS, headers={"Content-Type": "multipart/form-data; boundary=a"}, **form)
    assert "not a whole multipart form" in cut.text
    with pytest.raises(openai.NotFoundError):
        whisper.openai().audio.transcriptions.create(model="whisper-1", file=silence(1))


def test_a_route_that_the_model_cannot_serve_says_which_it_can(whisper, serve):
    assert TRANSCRIPTIONS in whisper.refusal()["message"]
    refusal = upload(serve(), silence(1))
    assert (refusal.status_code, "/v1/completions" in refusal.text) == (400, True)


def test_streams_seeds_and_limits(launch, small):
    server = launch("serve", *small, "--port", 0).ready()
    file, fields = silence(3), {"temperature": 1, "seed": 4, "top_k": 50, "max_completion_tokens": 60}
    whole = upload(server, file, **fields).json()["text"]
    assert (
        whole
        == upload(server, file, **fields).json()["text"]
        != upload(server, file, **fields | {"seed": 5}).json()["text"]
    )
    *chunks, usage = chunks_of(upload(server, file, stream=True, stream_include_usage=True, **fields).content)
    assert {chunk["object"] for chunk in chunks} == {"transcription.chunk"}
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == whole != ""
    assert usage["choices"] == [] and 0 < usage["usage"]["completion_tokens"] <= 60

    events = list(server.openai().audio.transcriptions.create(model="", file=file, stream=True, extra_body=fields))
    assert [event.type for event in events] == ["transcript.text.delta"] * (len(events) - 1) + ["transcript.text.done"]
    assert "".join(event.delta for event in events[:-1]) == events[-1].text == whole

    before = server.metric("generation_tokens_total")
    *_, last = chunks_of(upload(server, file, TRANSLATIONS, stream=True, max_completion_tokens=2).content)
    assert (last["object"], last["choices"][0]["finish_reason"]) == ("translation.chunk", "length")
    assert server.metric("generation_tokens_total") == before + 2

    # This model never ends a text. Its 20 tokens without timestamps are not the answer.
    assert upload(server, silence(1)).is_success
    assert server.metric("generation_tokens_total") > before + 2 + 20


def test_a_text_that_fits_in_no_way_is_not_called_whole(launch, small, tmp_path):
    # With no timestamp but the first, no segment can end.
    (tmp_path / "config.json").write_text((small[0] / "config.json").read_text())
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": list(range(50365, 51865))}))
    server = launch("serve", tmp_path, *small[1:], "--port", 0).ready()
    *_, last = chunks_of(upload(server, silence(1), stream=True).content)
    assert last["choices"][0]["finish_reason"] == "length"


def test_a_model_that_was_tuned_for_a_language_may_give_its_name(launch, small, tmp_path):
    (tmp_path / "config.json").write_text((small[0] / "config.json").read_text())
    (tmp_path / "generation_config.json").write_text(json.dumps({"language": "Hindi"}))
    server = launch("serve", tmp_path, *small[1:], "--port", 0).ready()
    assert upload(server, silence(1), response_format="verbose_json").json()["language"] == "hi"


def test_every_format_is_taken_and_more_requests_than_slots_agree(launch, small):
    server = launch("serve", *small, "--port", 0).ready()
    fields = {"response_format": "verbose_json", "temperature": 1, "seed": 1, "max_completion_tokens": 8}
    calls = [
        functools.partial(upload, server, clip.read_bytes(), **fields)
        for clip in CLIPS.iterdir()
        if clip.stem not in ("features", "bursts")
    ]
    alone = [call().json() for call in calls]
    assert len(alone) == 15 and all(0.5 <= answer["duration"] < 0.7 for answer in alone)
    assert [response.json() for response in at_once(calls)] == alone


def test_a_long_recording_lends_its_slot_to_a_short_one(launch, small):
    server = launch("serve", *small, "--port", 0, "--max-num-seqs", 1, env={"VLLM_SERVER_DEV_MODE": "1"}).ready()
    fields = {"response_format": "verbose_json", "temperature": 1, "seed": 2}
    alone = [upload(server, silence(seconds), **fields).json() for seconds in (1, 590)]
    ended = []

    def ask(seconds, ahead):
        server.wait_for(running=0, waiting=ahead)
        ended.append(upload(server, silence(seconds), **fields).json())

    def resume():
        server.wait_for(running=0, waiting=2)
        server.answer("/resume")

    server.answer("/pause")
    at_once([functools.partial(ask, 590, 0), functools.partial(ask, 1, 1), resume])
    assert ended == alone


def test_a_hang_up_ends_the_work_and_a_sleep_changes_nothing(launch, small):
    server = launch("serve", *small, "--port", 0, "--enable-sleep-mode", env={"VLLM_SERVER_DEV_MODE": "1"}).ready()
    ask = functools.partial(upload, server, silence(590), response_format="verbose_json", temperature=1, seed=2)
    generated = functools.partial(server.metric, "generation_tokens_total")
    usual, tokens = ask().json(), generated()
    assert "enable_prefix_caching=False" in server.log

    def nap(before):
        until(lambda: generated() > before)
        assert server.post("/sleep?level=2&mode=keep").is_success
        done = generated() - before
        assert server.post("/wake_up").is_success
        return done

    def slept_midway():
        response, done = at_once([ask, functools.partial(nap, generated())])
        assert response.json() == usual
        return done < tokens

    until(slept_midway)
    server.answer("/pause?mode=keep")
    with server.http.stream("POST", TRANSCRIPTIONS, files={"file": silence(40)}, data={"stream": True}):
        server.wait_for(running=0, waiting=1)
    server.wait_for(running=0, waiting=0)
    assert server.metric("request_success_total", finished_reason="abort") == 1


@pytest.mark.parametrize(("padding", "waiting"), [(0, 20), (10**6, 16)], ids=["by count", "by bytes"])
def test_only_so_many_uploads_wait_to_be_decoded(launch, small, padding, waiting):
    env = {"VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": "1", "VLLM_MAX_AUDIO_DECODE_DURATION_S": "1", "VLLM_SERVER_DEV_MODE": "1"}
    server = launch("serve", *small, "--port", 0, "--max-num-queued-reqs", 20, env=env).ready()
    file, taken, refused = silence(1) + b"JUNK" + padding.to_bytes(4, "little") + bytes(padding), 16 + waiting, []
    server.answer("/pause?mode=keep")

    def ask():
        response = upload(server, file, max_completion_tokens=1, language="en")
        if response.status_code == 503:
            refused.append(response.headers["Retry-After"])
        return response.status_code

    def release():
        until(lambda: len(refused) >= 2)
        server.answer("/resume")

    *statuses, _ = at_once([ask] * (taken + 2) + [release])
    assert sorted(statuses) == [200] * taken + [503] * 2


def test_uploads_that_wait_to_be_decoded_are_counted_and_can_be_aborted(launch, small):
    env = {"VLLM_MAX_AUDIO_DECODE_DURATION_S": "1", "VLLM_SERVER_DEV_MODE": "1"}
    server = launch("serve", *small, "--port", 0, env=env).ready()
    server.answer("/pause?mode=keep")

    def abort():
        until(lambda: server.metric("num_requests_waiting_by_reason", reason="capacity") == 16)
        server.wait_for(running=0, waiting=19)
        assert server.http.get("/load").json() == {"server_load": 19}
        return server.answer("/abort_requests")["aborted"]

    *responses, aborted = at_once([functools.partial(upload, server, silence(1))] * 19 + [abort])
    assert aborted == 19 and all("aborted" in response.json()["error"]["message"] for response in responses)
    server.wait_for(running=0, waiting=0)


def test_a_batch_takes_recordings_from_where_it_may(tmp_path, launch, small):
    (tmp_path / "media").mkdir()
    for name in "media/a b.wav", "private.wav":
        (tmp_path / name).write_bytes(silence(1))
    (tmp_path / "media/link.wav").symlink_to(tmp_path / "private.wav")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "media")
    fields = {"temperature": 1, "seed": 3, "max_completion_tokens": 5}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        good = [
            "data:audio/wav;base64," + base64.b64encode(silence(1)).decode(),
            (tmp_path / "media/a b.wav").as_uri(),
            f"http://127.0.0.1:{host.server_port}/a%20b.wav",
        ]
        bad = {
            f"http://127.0.0.1:{host.server_port}/none.wav": "404",
            f"http://localhost:{host.server_port}/a%20b.wav": "--allowed-media-domains",
            "file:../private.wav": "outside --allowed-local-media-path",
            "file:link.wav": "outside --allowed-local-media-path",
            "data:audio/wav;base64,SGVsbG8=": "not audio",
            None: "`file_url`",
        }
        bodies = [fields | {"file_url": url} for url in [*good, *bad]]
        lines = [{"custom_id": str(n), "url": TRANSCRIPTIONS, "body": body} for n, body in enumerate(bodies)]
        lines.append({"custom_id": "last", "url": TRANSLATIONS, "body": bodies[0] | {"response_format": "vtt"}})
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        allowed = ["--allowed-local-media-path", tmp_path / "media", "--allowed-media-domains", "127.0.0.1"]
        done = run("run-batch", "--model", *small, "-i", tmp_path / "in.jsonl", "-o", "-", *allowed)
        host.shutdown()
    *records, last = map(json.loads, done.stdout.splitlines())
    served = upload(launch("serve", *small, "--port", 0).ready(), silence(1), **fields).json()
    assert [record["response"]["body"] for record in records] == [served] * len(good) + [None] * len(bad)
    for record, cause in zip(records[len(good) :], bad.values(), strict=True):
        assert cause in record["error"]["error"]["message"]
    assert last["response"]["body"].startswith("WEBVTT\n")


def test_a_batch_fetches_from_no_private_address_even_by_a_redirect(tmp_path, small):
    class Redirect(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302)
            self.send_header("Location", f"http://localhost:{host.server_port}/private.wav")
            self.end_headers()

    asked = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Redirect) as host:
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        body = {"file_url": f"http://127.0.0.1:{host.server_port}/a.wav"}
        (tmp_path / "in.jsonl").write_text(json.dumps({"custom_id": "a", "url": TRANSCRIPTIONS, "body": body}))
        words = ["run-batch", "--model", *small, "-i", tmp_path / "in.jsonl", "-o", "-"]
        by_default, listed = run(*words), run(*words, "--allowed-media-domains", "127.0.0.1")
        host.shutdown()
    assert "not a public address" in by_default.stdout and "localhost is not among" in listed.stdout
    assert asked == ["/a.wav"]


def test_a_recording_that_memory_cannot_hold_fails_alone(small):
    limited = ("prlimit", f"--data={256 << 20}", "--core=0", BINARY)
    with Server(
        "serve", *small, "--port", 0, env={"VLLM_MAX_AUDIO_DECODE_DURATION_S": "9000"}, command=limited
    ) as server:
        reply = upload(server.ready(), silence(3000))
        assert reply.status_code == 503 and "not enough memory for decoding a recording" in reply.text
        assert upload(server, silence(1), max_completion_tokens=1).status_code == 200
