"""`AsyncLLMEngine` and `LLMEngine`."""

import asyncio
import signal
import time
import weakref
from contextlib import suppress

import pytest
from tokenmill import AsyncEngineArgs, AsyncLLMEngine, EngineArgs, LLMEngine, SamplingParams, StructuredOutputsParams
from tokenmill.engine.tracker import Tracker
from tokenmill.sampling_params import RequestOutputKind
from tokenmill.v1.engine.async_llm import AsyncLLM

from harness import PATIENCE
from package import TOY
from toy import ENDLESS

FIELDS = {"n": 2, "seed": 5, "max_tokens": 200, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": 0}


@pytest.fixture
def engine(toy_folder):
    """It runs one sequence at a time, so a request that was not aborted holds up the next."""
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=toy_folder, max_num_seqs=1, **TOY))
    yield engine
    engine.shutdown()


def run(work):
    return asyncio.run(asyncio.wait_for(work, PATIENCE))


async def collect(engine, name="r", prompt="ab", **fields):
    return [output async for output in engine.generate(prompt, SamplingParams(**fields), name)]


def test_every_kind_of_stream_adds_up_to_the_batchs_output(engine, make_llm):
    (whole,) = make_llm().generate("ab", SamplingParams(**FIELDS))
    # Each on a loop of its own.
    streams = [run(collect(engine, output_kind=kind, **FIELDS)) for kind in RequestOutputKind]
    for stream in streams:
        assert [output.finished for output in stream] == [False] * (len(stream) - 1) + [True]
        assert (stream[0].prompt_logprobs, stream[-1].request_id, stream[-1].prompt) == (
            whole.prompt_logprobs,
            "r",
            "ab",
        )
    cumulative, deltas, (final,) = streams
    assert cumulative[-1].outputs == final.outputs == whole.outputs
    for expected in whole.outputs:
        pieces = [sample for output in deltas for sample in output.outputs if sample.index == expected.index]
        assert "".join(piece.text for piece in pieces) == expected.text
        assert [position for piece in pieces for position in piece.logprobs] == expected.logprobs
        assert (pieces[-1].cumulative_logprob, pieces[-1].finish_reason) == (expected.cumulative_logprob, "length")


def test_a_stream_grows_until_it_is_aborted(engine):
    async def read():
        outputs = []
        async for output in engine.generate("a", SamplingParams(**ENDLESS), "r"):
            outputs.append(output)
            if len(outputs) == 3:
                with pytest.raises(ValueError, match="request_id 'r' is in use"):
                    await collect(engine)
                await engine.abort(["r", "unknown"])
        return [output.outputs[0] for output in outputs]

    first, second, *_, last = run(read())
    assert (
        0 < len(first.token_ids) < len(second.token_ids) and last.token_ids[: len(first.token_ids)] == first.token_ids
    )
    assert (second.finish_reason, last.finish_reason) == (None, "abort")


@pytest.mark.parametrize("how", ["close", "cancel", "cancel at once", "abort at once"])
def test_a_stream_that_is_given_up_frees_the_engine_and_its_id(engine, how):
    async def give_up():
        if how == "close":
            stream = engine.generate("a", SamplingParams(**ENDLESS), "r")
            await anext(stream)
            await stream.aclose()
        else:
            task = asyncio.create_task(collect(engine, **ENDLESS))
            await asyncio.sleep(0)
            while how == "cancel" and not any(
                m.name == "vllm:generation_tokens" and m.value for m in engine.get_metrics()
            ):
                await asyncio.sleep(0.005)
            await engine.abort("r") if how == "abort at once" else task.cancel()
            await asyncio.wait([task])
        return await collect(engine, max_tokens=3, ignore_eos=True)

    assert len(run(give_up())[-1].outputs[0].token_ids) == 3


def test_a_stream_that_nobody_reads_holds_up_nobody_and_loses_nothing(engine):
    async def read_late():
        stalled = engine.generate("ab", SamplingParams(**FIELDS), "stalled")
        outputs = [await anext(stalled)]
        whole = (await collect(engine, **FIELDS))[-1]
        return outputs + [output async for output in stalled], whole

    outputs, whole = run(read_late())
    assert len(outputs) <= 2 and outputs[-1].outputs == whole.outputs


def test_streams_run_together_and_fail_alone(engine):
    doomed = {"structured_outputs": StructuredOutputsParams(choice=["ab"]), "allowed_token_ids": [ord("a")]}

    async def together():
        fine = [collect(engine, str(at), str(at)) for at in range(300)]
        return await asyncio.gather(
            collect(engine, "a", ""), collect(engine, "b", **doomed), *fine, return_exceptions=True
        )

    refused, failed, *streams = run(together())
    assert isinstance(refused, ValueError) and isinstance(failed, RuntimeError) and "cannot be met" in str(failed)
    assert [(stream[-1].request_id, stream[-1].prompt) for stream in streams] == [(str(at),) * 2 for at in range(300)]


def test_sleep_aborts_a_stream_and_the_next_waits_for_the_waking(engine):
    async def nap():
        first = engine.generate("a", SamplingParams(**ENDLESS), "first")
        await anext(first)
        await engine.sleep()
        aborted = [output async for output in first][-1]
        second = asyncio.create_task(collect(engine, max_tokens=1, ignore_eos=True))
        while not any(m.name == "vllm:num_requests_waiting" and m.value for m in engine.get_metrics()):
            await asyncio.sleep(0.005)
        assert await engine.is_sleeping() and not second.done()
        await engine.wake_up()
        return [output.outputs[0].finish_reason for output in (aborted, (await second)[-1])]

    assert run(nap()) == ["abort", "length"]


def test_shutting_down_ends_open_streams(engine):
    async def read():
        async for _ in engine.generate("a", SamplingParams(**ENDLESS), "r"):
            engine.shutdown()

    for work in (read(), collect(engine)):
        with pytest.raises(RuntimeError, match="shut down"):
            run(work)


def test_health_is_the_engines(toy_folder, monkeypatch):
    monkeypatch.setenv("VLLM_ENGINE_ITERATION_TIMEOUT_S", "0.000001")
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=toy_folder, **TOY))

    async def watch():
        async for _ in engine.generate("a", SamplingParams(**ENDLESS), "r"):
            if engine.errored:
                await engine.check_health()

    with pytest.raises(RuntimeError, match="on one step"):
        run(watch())
    engine.shutdown()
    assert engine.errored


def test_a_loop_does_not_keep_an_idle_engine_alive(toy_folder):
    async def use():
        engine = AsyncLLMEngine(AsyncEngineArgs(toy_folder, **TOY))
        await collect(engine)
        alive = weakref.ref(engine)
        del engine
        await asyncio.sleep(0)
        return alive()

    assert run(use()) is None


def test_the_stepping_engine(toy_folder, make_llm):
    engine, last = LLMEngine.from_engine_args(EngineArgs(model=toy_folder, **TOY)), {}
    engine.add_request("long", "a", SamplingParams(**ENDLESS))
    engine.add_request("short", "ab", SamplingParams(**FIELDS))
    while engine.has_unfinished_requests():
        last |= {output.request_id: output for output in engine.step()}
        if engine.get_num_unfinished_requests() == 1:
            engine.abort_request("long")
    assert last["long"].outputs[0].finish_reason == "abort" and engine.step() == []
    assert last["short"].outputs == make_llm().generate("ab", SamplingParams(**FIELDS))[0].outputs


def test_an_aborted_id_is_free_at_once(engine, toy_folder):
    async def again():
        first = engine.generate("ab", SamplingParams(**ENDLESS), "r")
        await anext(first)
        await engine.abort("r")
        second = await collect(engine, max_tokens=3, ignore_eos=True)
        return [[output async for output in first][-1], second[-1]]

    assert [output.outputs[0].finish_reason for output in run(again())] == ["abort", "length"]
    stepped = LLMEngine(EngineArgs(model=toy_folder, **TOY))
    stepped.add_request("r", "ab", SamplingParams(**ENDLESS))
    stepped.abort_request("r")
    stepped.add_request("r", "ab", SamplingParams(max_tokens=3, ignore_eos=True))
    assert reasons(stepped) == ["length"]


def reasons(engine):
    found, deadline = [], time.monotonic() + PATIENCE
    while engine.has_unfinished_requests():
        assert time.monotonic() < deadline
        with suppress(KeyboardInterrupt):
            found += [output.outputs[0].finish_reason for output in engine.step() if output.finished]
    return found


def test_ctrl_c_in_a_step_loses_no_output(toy_folder, monkeypatch):
    def interrupted(tracker, update, absorb=Tracker.absorb):
        signal.raise_signal(signal.SIGINT)
        absorb(tracker, update)

    engine = LLMEngine(EngineArgs(model=toy_folder, **TOY))
    monkeypatch.setattr(Tracker, "absorb", interrupted)
    # A shell starts its background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for name in "abc":
            engine.add_request(name, "ab", SamplingParams(max_tokens=3, ignore_eos=True))
        assert reasons(engine) == ["length"] * 3
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_sleep_aborts_the_requests_that_the_engine_has_not_been_given_yet(toy_folder):
    engine, params = LLMEngine(EngineArgs(model=toy_folder, max_num_seqs=1, **TOY)), SamplingParams(**ENDLESS)
    for number in range(2100):
        engine.add_request(str(number), "ab", params)
    engine.sleep()
    assert reasons(engine) == ["abort"] * 2100
