"""Drives headless Chromium through its DevTools pipe, with the standard library alone."""

import base64
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from harness import PATIENCE

NAMES = ["chromium", "chromium-browser", "google-chrome"]
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--no-first-run",
    # Nothing but the pages under test is ever fetched.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def program():
    found = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    assert found, "Chromium is missing: run scripts/install-programs, or name the program in CHROMIUM"
    return found


class Browser:
    def __init__(self):
        self.profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # Chromium has no sandbox for root.
        flags = [*FLAGS, f"--user-data-dir={self.profile.name}", *["--no-sandbox"] * (os.geteuid() == 0)]
        self.stderr = Path(self.profile.name, "stderr")
        with self.stderr.open("w") as stderr:
            # It reads commands from descriptor 3 and answers on 4.
            self.process = subprocess.Popen(
                ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", program(), *flags, "about:blank"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )
        self.unread, self.calls, self.events = b"", 0, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        self.profile.cleanup()

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "Chromium does not answer"
            data = os.read(self.process.stdout.fileno(), 1 << 20)
            assert data, f"Chromium ended:\n{self.stderr.read_text()}"
            self.unread += data
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, session=None, **params):
        self.calls += 1
        command = {"id": self.calls, "method": method, "params": params} | ({"sessionId": session} if session else {})
        self.process.stdin.write(json.dumps(command).encode() + b"\0")
        self.process.stdin.flush()
        while (message := self.receive()).get("id") != self.calls:
            self.events.append(message)
        assert "error" not in message, f"{method}: {message['error']}"
        return message["result"]


class Page:
    """A tab with storage of its own."""

    def __init__(self, browser, url, width=1280, height=900, dark=False, preload=""):
        self.browser = browser
        self.context = browser.call("Target.createBrowserContext")["browserContextId"]
        target = browser.call("Target.createTarget", url="about:blank", browserContextId=self.context)["targetId"]
        self.session = browser.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        for domain in ["Log", "Network", "Page", "Runtime"]:
            self.call(f"{domain}.enable")
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.call("Emulation.setEmulatedMedia", features=[scheme])
        self.call("Page.addScriptToEvaluateOnNewDocument", source=preload)
        self.visit(url)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.browser.call("Target.disposeBrowserContext", browserContextId=self.context)

    def call(self, method, **params):
        return self.browser.call(method, self.session, **params)

    def visit(self, url):
        """Takes a URL or a file's path."""
        loaded = self.call("Page.navigate", url=url.as_uri() if isinstance(url, Path) else url)
        assert not loaded.get("errorText"), loaded
        self.wait("location.href != 'about:blank' && document.readyState == 'complete'")

    def eval(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer["exceptionDetails"]
        return answer["result"].get("value")

    def wait(self, expression):
        deadline = time.monotonic() + PATIENCE
        while not (found := self.eval(expression)):
            assert time.monotonic() < deadline, f"never true: {expression}\n{self.problems()}"
            time.sleep(0.03)
        return found

    def texts(self, selector):
        return self.eval(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => node.textContent)")

    def click(self, selector, times=1):
        """With the mouse, so that it fails on what is hidden or covered."""
        x, y = self.wait(f"""(node => {{
            if (!node) return null;
            node.scrollIntoView({{block: "center", behavior: "instant"}});
            const box = node.getBoundingClientRect(), x = box.x + box.width / 2, y = box.y + box.height / 2;
            return node.contains(document.elementFromPoint(x, y)) && [x, y];
        }})(document.querySelector({json.dumps(selector)}))""")
        for count in range(1, times + 1):
            for kind in ["mousePressed", "mouseReleased"]:
                self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=count)

    def type(self, selector, text):
        self.click(selector)
        self.call("Input.insertText", text=text)

    def press_enter(self):
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def screenshot(self, path):
        """Of the whole page, as PNG."""
        clip = self.call("Page.getLayoutMetrics")["cssContentSize"] | {"scale": 1}
        data = self.call("Page.captureScreenshot", captureBeyondViewport=True, clip=clip)["data"]
        Path(path).write_bytes(base64.b64decode(data))

    def events(self, method):
        self.eval("0")
        own = (event for event in self.browser.events if event.get("sessionId") == self.session)
        return [event["params"] for event in own if event.get("method") == method]

    def requests(self):
        """Every URL that the page has asked for."""
        return [event["request"]["url"] for event in self.events("Network.requestWillBeSent")]

    def problems(self):
        """Uncaught exceptions, failed requests, and what a Content-Security-Policy blocked."""
        thrown = [event["exceptionDetails"] for event in self.events("Runtime.exceptionThrown")]
        logged = [event["entry"] for event in self.events("Log.entryAdded") if event["entry"]["level"] == "error"]
        return [problem.get("exception", {}).get("description", problem["text"]) for problem in thrown + logged]
