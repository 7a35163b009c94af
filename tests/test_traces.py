"""`--otlp-traces-endpoint`, against receivers made of OpenTelemetry's own definitions."""

import http.server
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import pooled
import toy
from harness import CHAT, failure, until

pytestmark = pytest.mark.telemetry

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SOON = {"OTEL_BSP_SCHEDULE_DELAY": "10"}
TIMES = [
    "e2e",
    "time_in_queue",
    "time_to_first_token",
    "time_in_model_prefill",
    "time_in_model_decode",
    "time_in_model_inference",
]


@contextmanager
def over_grpc(exports):
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

    class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append((request, dict(context.invocation_metadata())))
            return trace_service_pb2.ExportTraceServiceResponse()

    receiver = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Receiver(), receiver)
    port = receiver.add_insecure_port("127.0.0.1:0")
    receiver.start()
    yield f"grpc://127.0.0.1:{port}", {}
    receiver.stop(0)


@contextmanager
def over_http(exports):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            exports.append((request, self.headers))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.01], daemon=True).start()
        yield (
            f"http://127.0.0.1:{receiver.server_port}/v1/traces",
            {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
        )
        receiver.shutdown()


def attributes_of(holder):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}


def spans_of(exports):
    return [
        span
        for request, _ in exports
        for resource in request.resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


@pytest.mark.parametrize("receiver", [over_grpc, over_http])
def test_each_request_has_a_span_under_its_parent(serve, receiver):
    exports = []
    with receiver(exports) as (endpoint, env):
        env |= {"OTEL_SERVICE_NAME": "mill", "OTEL_EXPORTER_OTLP_HEADERS": "x-team=a"}
        server = serve("--otlp-traces-endpoint", endpoint, env=env)
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b"}
        answer = server.answer(CHAT, headers=headers, temperature=0.7, top_p=0.9, n=2, ignore_eos=True)
        server.stream(headers={"traceparent": "nonsense"})
        server.answer(headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
        # A stop sends what is left.
        server.process.terminate()
        assert server.exit_status() == 0

    child, root = sorted(spans_of(exports), key=lambda span: span.start_time_unix_nano)
    assert (child.name, child.kind, child.trace_state) == ("llm_request", child.SPAN_KIND_SERVER, "a=b")
    assert (child.trace_id.hex(), child.parent_span_id.hex(), root.parent_span_id) == (TRACE, PARENT, b"")
    attributes = {name.removeprefix("gen_ai."): value for name, value in attributes_of(child).items()}
    whole, queue, first_token, prefill, decode, inference = (attributes.pop(f"latency.{name}") for name in TIMES)
    assert (queue + prefill, prefill + decode) == pytest.approx((first_token, inference)) and whole >= queue + inference
    assert attributes == {
        "request.id": answer["id"],
        "request.temperature": 0.7,
        "request.top_p": 0.9,
        "request.max_tokens": 12,
        "request.n": 2,
        "response.model": "toy",
        "usage.prompt_tokens": answer["usage"]["prompt_tokens"],
        "usage.completion_tokens": 24,
    }
    request, metadata = exports[0]
    assert (attributes_of(request.resource_spans[0].resource)["service.name"], metadata["x-team"]) == ("mill", "a")


def test_embeddings_and_abandoned_requests_have_spans(serve, launch):
    exports = []
    with over_grpc(exports) as (endpoint, _):
        encoder = launch(
            "serve", pooled.MODELS / "mpnet-mean", "--port", 0, "--otlp-traces-endpoint", endpoint, env=SOON
        )
        tokens = encoder.ready().answer("/v1/embeddings", input=["a", "b"])["usage"]["prompt_tokens"]
        assert attributes_of(until(lambda: spans_of(exports))[0])["gen_ai.usage.prompt_tokens"] == tokens
        server = serve("--otlp-traces-endpoint", endpoint, env=SOON)
        request = server.send(**toy.ENDLESS)
        server.wait_for(running=1, waiting=0)
        request.close()
        until(lambda: len(spans_of(exports)) == 2)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_collector_that_is_silent_or_gone_holds_up_no_request(serve, protocol):
    env = SOON | {
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_BSP_MAX_QUEUE_SIZE": "4",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "600000",
    }
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = serve("--otlp-traces-endpoint", f"http://127.0.0.1:{silent.getsockname()[1]}", env=env)
        assert server.ids()
        with silent.accept()[0]:
            assert all(server.ids() for _ in range(20))
    assert server.logged("Traces are being dropped") and server.ids()
    server.process.terminate()
    assert server.exit_status() == 0 and server.log.count("Traces are being dropped") == 1


def test_an_endpoints_password_is_decoded_and_never_logged(serve):
    exports = []
    with over_http(exports) as (endpoint, env):
        server = serve("--otlp-traces-endpoint", endpoint.replace("://", "://ab:%7E~~@"), env=env | SOON)
        server.answer()
        assert until(lambda: exports)[0][1]["Authorization"] == "Basic YWI6fn5+"
    assert "~~" not in server.log


def test_an_endpoint_that_cannot_work_is_refused(toy_folder):
    for endpoint, cause in [
        ("ftp://127.0.0.1", "must start with"),
        ("https://127.0.0.1", "TLS needs"),
        ("http://a b", "invalid"),
    ]:
        assert cause in failure(toy_folder, "--load-format", "dummy", "--otlp-traces-endpoint", endpoint)
