"""Headless Chromium, driven over a pair of pipes. It opens local files, and can resolve no name."""

import base64
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
from pathlib import Path

CHROMIUM = shutil.which("chromium")
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-first-run",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # it will not start as root otherwise
]
PATIENCE = 120


class Browser:
    def __init__(self, profile):
        commands, self._commands = os.pipe()
        self._replies, replies = os.pipe()

        def take_descriptors_3_and_4():
            spare = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 10) for each in (commands, replies)]
            os.dup2(spare[0], 3)
            os.dup2(spare[1], 4)

        self._process = subprocess.Popen(
            [CHROMIUM, *FLAGS, f"--user-data-dir={profile}", "about:blank"],
            preexec_fn=take_descriptors_3_and_4,
            close_fds=False,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        os.close(commands)
        os.close(replies)
        self._unread = b""
        self._calls = 0
        self._session = {}
        self.events = []
        page = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=page, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def close(self):
        self._process.send_signal(signal.SIGTERM)
        self._process.wait(PATIENCE)
        os.close(self._commands)
        os.close(self._replies)

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._replies], [], [], PATIENCE)[0], "Chromium does not answer"
            piece = os.read(self._replies, 1 << 20)
            assert piece, "Chromium has ended"
            self._unread += piece
        text, self._unread = self._unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            assert message["method"] != "Page.javascriptDialogOpening", "a name was run as a script"
            self.events.append(message)
        return message

    def call(self, method, **params):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params} | self._session
        os.write(self._commands, json.dumps(request).encode() + b"\0")
        while (message := self._read()).get("id") != self._calls:
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, path, width=1200, dark=False):
        """Requires that the page raises no error and asks for nothing but itself."""
        self.resize(width)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.call("Emulation.setEmulatedMedia", features=[scheme])
        self.events = []
        address = Path(path).resolve().as_uri()
        self.call("Page.navigate", url=address)
        while not self._seen("Page.loadEventFired"):
            self._read()
        self.settle()
        requests = {event["request"]["url"] for event in self._seen("Network.requestWillBeSent")}
        assert requests - {"data:,"} == {address}

    def _seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def resize(self, width):
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)

    def settle(self):
        """Waits for the page to be drawn, and requires that it has raised no error."""
        for _ in range(3):
            self.evaluate("new Promise(requestAnimationFrame)")
        assert self._seen("Runtime.exceptionThrown") + self._seen("Log.entryAdded") == []

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent)"
        )

    def click(self, selector, text):
        """With the mouse, on the element that matches and has this text."""
        x, y = self.evaluate(f"""(() => {{
            const all = [...document.querySelectorAll({json.dumps(selector)})];
            const element = all.find(e => e.textContent === {json.dumps(text)});
            element.scrollIntoView({{block: "center", inline: "center"}});
            const box = element.getBoundingClientRect();
            return [box.x + box.width / 2, box.y + box.height / 2];
        }})()""")
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)
        self.settle()

    def type(self, selector, text):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")
        self.call("Input.insertText", text=text)
        self.settle()

    def screenshot(self, path, top=0, height=None):
        size = self.call("Page.getLayoutMetrics")["cssContentSize"]
        clip = {
            "x": 0,
            "y": top,
            "width": size["width"],
            "height": height or size["height"] - top,
            "scale": 1,
        }
        picture = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        Path(path).write_bytes(base64.b64decode(picture["data"]))
