"""`ringfeed serve` under wrk, also while workers are killed. Every answer is compared with `predict`'s."""

import contextlib
import csv
import io
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from common import COMMAND, FASHION, family, fashion_mnist, summary, train_command
from numpy.typing import NDArray

SECONDS, KILL_EVERY = 8, 0.1
SCRIPT = """
local function read(name) return io.open(name, "rb"):read("*a") end
wrk.method, wrk.body = "POST", read("body")
local expected = read("answer")
function response(status, _, body) if status ~= 200 or body ~= expected then print("WRONG") end end
"""


def as_npy(array: NDArray[Any]) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def as_json(array: NDArray[Any]) -> bytes:
    return json.dumps(array.tolist()).encode()


def measure(server: int, url: str, connections: int, is_killing: bool) -> str:
    flags = f"--threads 1 --connections {connections} --duration {SECONDS} --latency --script check.lua"
    with subprocess.Popen(["wrk", *flags.split(), url], stdout=subprocess.PIPE, text=True) as wrk:
        kills = 0
        while is_killing and wrk.poll() is None:
            time.sleep(KILL_EVERY)
            with contextlib.suppress(OSError, KeyError):
                os.kill(family(server)[f"rf:worker-{kills % 2}"], signal.SIGKILL)
                kills += 1
        output = wrk.communicate()[0]
    keys = ("Requests/sec:", " 50%", " 99%")
    speed, median, tail = (re.findall(rf"{key}\s+(\S+)", output)[-1] for key in keys)
    broken = sum(map(int, re.findall(r"(?:connect|read|write|timeout) (\d+)", output)))
    return f"{kills} | {float(speed):,.0f} | {median} | {tail} | {broken + output.count('WRONG')}"


def main() -> None:
    if not shutil.which("wrk"):
        return print("The service is left out, because it needs wrk")
    images = fashion_mnist()[0][:2000]
    bodies = [
        ("1 row, .npy", 1, as_npy, 32),
        ("1 row, JSON", 1, as_json, 32),
        ("1 row, .npy", 1, as_npy, 1),
        ("2,000 rows, .npy", 2000, as_npy, 4),
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        summary(train_command("run", FASHION, "--epochs", 1))
        np.save("x.npy", images)
        table = subprocess.check_output([COMMAND, "predict", "run", "x.npy"], text=True)
        _, *expected = csv.reader(table.split())
        Path("check.lua").write_text(SCRIPT)
        command = [COMMAND, "serve", "run", "--port", "0", "--workers", "2"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as server:
            assert server.stdout
            url = f"{server.stdout.readline().split()[-1]}/predict"
            print(f"| Body | Clients | Kills | Requests/s | Median | p99 | Errors |\n{'|---' * 7}|")
            try:
                for name, rows, encode, connections in bodies:
                    Path("body").write_bytes(body := encode(images[:rows]))
                    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                    Path("answer").write_bytes(answer := opener.open(url, body).read())
                    pairs = zip(*json.loads(answer).values(), strict=True)
                    served = [[label, f"{np.float32(chance):.6f}"] for label, chance in pairs]
                    assert served == expected[:rows]
                    for is_killing in (False, True):
                        figures = measure(server.pid, url, connections, is_killing)
                        print(f"| {name} | {connections} | {figures} |")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
