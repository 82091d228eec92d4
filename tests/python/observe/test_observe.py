"""`top`, `--trace`, `--metrics-port`, `report` and `completions`, on the command's runs."""

import contextlib
import fcntl
import itertools
import json
import os
import pty
import re
import signal
import socket
import struct
import subprocess
import termios
import urllib.request
from html.parser import HTMLParser
from pathlib import Path

import pyte
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from helpers.command import COMMAND, last_logged, metrics, refusal, ringfeed, top, train, verdict
from helpers.paths import ROOT
from helpers.pictures import photo_folder
from helpers.waiting import eventually

ENDLESS = ["--epochs", 10**6, "--workers", 2]


def test_top_lists_a_run_and_shows_each_process_and_ring(start):
    run = start(*ENDLESS).wait_for_step(20)
    os.kill(old := run.processes()["rf:prefetch-1"], signal.SIGKILL)
    eventually(lambda: run.processes().get("rf:prefetch-1", old) != old)
    assert run.owner.pid in [entry["pid"] for entry in json.loads(ringfeed("top", "--json").stdout)["runs"]]
    # On a busy machine, a look may be over before the next step is.
    view = eventually(lambda: (view := top("run"))["throughput"] > 0 and view)
    assert view["folder"] == str(Path("run").resolve()) and view["loss"] >= 0
    pids = {f"rf:{process['role']}": process["pid"] for process in view["processes"][1:]}
    assert pids.items() | {("rf:supervisor", run.processes()["rf:supervisor"])} == run.processes().items()
    assert [process["restarts"] for process in view["processes"]] == [0, 0, 1, 0, 0]
    learner = view["processes"][3]
    assert learner["cpu"] > 0
    status = Path(f"/proc/{learner['pid']}/status").read_text()
    assert learner["memory"] == pytest.approx(1024 * int(status.split("VmRSS:")[1].split()[0]), rel=0.2)
    # Between two steps the learner has no item.
    assert re.fullmatch(r"step \d+", eventually(lambda: top("run")["processes"][3]["item"]))

    os.kill(learner["pid"], signal.SIGSTOP)
    view = top(run.owner.pid)
    assert view["processes"][3]["state"] == "suspended" and view["processes"][1]["state"] == "waiting"
    assert view["verdict"]["stage"] == "suspended" and "learner-0" in view["verdict"]["finding"]

    def is_full():
        """Near the end of an epoch, fewer batches are left than the rings hold."""
        os.kill(learner["pid"], signal.SIGCONT)
        run.wait_for_step(last_logged()["step"] + 1)
        os.kill(learner["pid"], signal.SIGSTOP)
        return sum(ring["used"] for ring in top("run")["rings"][:2]) in (5, 6)

    eventually(is_full)
    assert "learner-0" in ringfeed("top", "run").stdout
    run.owner.kill(), run.owner.wait()
    assert "no live run" in refusal("top", "run")


def test_the_verdict_tells_decoding_from_transforming_from_learning(start):
    common = [*ENDLESS, "--batch-size", 4, "--test-fraction", 0]
    for stage, data, steps, hidden in [
        ("reading", photo_folder("large", 8, width=1600, height=1200), "center-crop=4", 4),
        (
            "transform",
            photo_folder("small", 8, width=16, height=16),
            "resize=1500,rotate=9,center-crop=4",
            4,
        ),
        ("learner", "small", "resize=16", "3000,3000"),
    ]:
        run = start(data, *common, "--transform", steps, "--hidden", hidden, out=stage).wait_for_step(1)
        assert "--" in verdict(run.owner.pid, stage)["advice"]
        run.owner.kill()


def test_top_draws_in_a_terminal_and_gives_it_back(start):
    run, (ours, theirs) = start(*ENDLESS).wait_for_step(20), pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 160, 0, 0))
    before, screen = termios.tcgetattr(theirs), pyte.Screen(160, 30)
    stream = pyte.ByteStream(screen)
    os.set_blocking(ours, False)

    def shows(*patterns):
        try:
            stream.feed(os.read(ours, 1 << 16))
        except BlockingIOError:
            return all(re.search(pattern, "\n".join(screen.display)) for pattern in patterns)

    with subprocess.Popen(
        [COMMAND, "top", "run"], stdin=theirs, stdout=theirs, start_new_session=True
    ) as process:
        try:
            eventually(
                lambda: shows("Slow stage", r"learner-0 +\d+", "samples/s", r"loss \d", "[⠁-⣿]", "log bytes")
            )
            os.write(ours, b"\x1b")
            eventually(lambda: shows("Enter attach", rf"{run.owner.pid} +\d+ samples/s"))
            os.write(ours, b"q")
            eventually(lambda: shows() and process.poll() is not None)
        finally:
            process.kill()
    assert process.returncode == 0 and termios.tcgetattr(theirs) == before


def test_top_ends_when_its_terminal_closes(start):
    start(*ENDLESS).wait_for_step(20)
    ours, theirs = pty.openpty()
    with subprocess.Popen([COMMAND, "top", "run"], stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            os.close(theirs), os.read(ours, 1), os.close(ours)
            assert process.wait(30) == 1
        finally:
            process.kill()


def test_a_trace_may_go_into_the_runs_folder_and_a_refused_command_keeps_it():
    train("--epochs", 100, "--trace", "run/trace.json")
    assert json.loads(trace := Path("run/trace.json").read_text())
    assert "already here" in refusal("train", "--out", "run", "--trace", "run/trace.json")
    assert Path("run/trace.json").read_text() == trace


def scrape(run):
    url = re.search(r"http://127.0.0.1:\d+/metrics", run.errors.read_text())[0]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    families = text_string_to_metric_families(opener.open(url, timeout=20).read().decode())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_idle_connections_do_not_keep_prometheus_out(start):
    run = start(*ENDLESS, "--metrics-port", 0, prefix=["prlimit", "--nofile=100"]).wait_for_step(20)
    port = int(re.search(r":(\d+)/metrics", run.errors.read_text())[1])
    with contextlib.ExitStack() as stack:
        for _ in range(120):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert eventually(lambda: scrape(run).get(("ringfeed_done_total", "samples"))) > 0


def test_a_killed_observer_is_replaced_and_what_it_half_wrote_is_cut_off(start):
    run = start(*ENDLESS, "--metrics-port", 0, "--trace", "trace.json").wait_for_step(20)
    trace = Path("trace.json")
    for kills in range(3):
        eventually(lambda kills=kills: trace.read_text().count('"learner-0"') > kills)
        # A write begins only once the one before it has its bookmark.
        for _ in range(2):
            size = trace.stat().st_size
            eventually(lambda size=size: trace.stat().st_size > size + (1 << 16))
        os.kill(observer := run.processes()["rf:observer"], signal.SIGSTOP)
        eventually(lambda observer=observer: ") T " in Path(f"/proc/{observer}/stat").read_text())
        with trace.open("a") as file:
            file.write('{"ph":"X","na' + " " * (1 << 22) + "half")
        os.kill(observer, signal.SIGKILL)
        eventually(lambda observer=observer: not Path(f"/proc/{observer}").exists())
        eventually(lambda: scrape(run).get(("ringfeed_done_total", "samples")))
    eventually(lambda: trace.read_text().count('"learner-0"') == 4)
    run.owner.send_signal(signal.SIGINT)
    assert run.finish(130)["restarts"] == 0
    assert run.errors.read_text().count("observer died of SIGKILL and was replaced") == 3
    names = [event for event in json.loads(trace.read_text()) if event["name"] == "thread_name"]
    assert len({event["tid"] for event in names if event["args"]["name"] == "learner-0"}) == 4


def test_prometheus_parses_the_metrics_and_the_trace_has_every_process(start):
    run = start(*ENDLESS, "--metrics-port", 0, "--trace", "trace.json").wait_for_step(20)
    eventually(lambda: '"learner-0"' in Path("trace.json").read_text())
    os.kill(run.processes()["rf:learner-0"], signal.SIGKILL)
    first = eventually(lambda: (found := scrape(run)).get(("ringfeed_restarts_total", "learner-0")) and found)
    assert first["ringfeed_memory_bytes", "logger"] > 0 and first["ringfeed_ring_capacity", "prefetch-0"] >= 3
    eventually(
        lambda: scrape(run)["ringfeed_done_total", "samples"] > first["ringfeed_done_total", "samples"]
    )
    observer = run.processes()["rf:observer"]
    run.owner.send_signal(signal.SIGINT)
    run.finish(130)
    assert not Path(f"/proc/{observer}").exists()

    events = json.loads(Path("trace.json").read_text())
    roles = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    found = {(roles[event["tid"]], event["name"]) for event in events if event["ph"] != "M"}
    assert found >= {
        ("prefetch-0", "reading"),
        ("learner-0", "learner"),
        ("learner-0", "replaced"),
        ("logger", "waiting"),
    }
    for track in roles:
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == track]
        assert all(one["ts"] + one["dur"] <= other["ts"] + 0.002 for one, other in itertools.pairwise(slices))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_a_report_overlays_runs_and_keeps_their_text_as_text(start):
    run = start("--epochs", 10**6, "--lr", 0.002, "--log-every", 1).wait_for_step(20)
    os.kill(run.processes()["rf:learner-0"], signal.SIGKILL)
    eventually(lambda: "was replaced" in run.errors.read_text())
    run.owner.send_signal(signal.SIGINT)
    train("--resume", "--epochs", run.finish(130)["epochs"] + 30)
    train("--epochs", 1, out=(odd := "<script>&'"))
    with Path(odd, "metrics.jsonl").open("a") as file:
        file.write('{"step": 24, "time": 1, "<img src=x>": 1e308}\n{"step": 25, "ti')

    assert ringfeed("report", "run", odd).stdout == "run/report.html\n"
    page = Page("run/report.html")
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    expected = [odd, "<img src=x>", "0.002", "gradient", "✕", "▶", str(metrics()[-1]["step"])]
    assert {*expected, json.loads(Path("run/machine.json").read_text())["kernel"]} <= set(page.texts)
    assert any(text.startswith("learner-0 died of SIGKILL") for text in page.texts)
    long, short = [fields["points"].split() for tag, fields in page.tags if tag == "polyline"][:2]
    heights = [float(point.split(",")[1]) for point in long]
    assert 300 <= len(long) <= 600 and len(short) == 3 and heights[0] < heights[-1]


def test_a_report_leaves_out_the_steps_that_a_resumed_program_logged_again():
    def report(folder, points):
        Path(folder).mkdir()
        lines = (json.dumps({"step": step, "time": 1, name: value}) + "\n" for name, step, value in points)
        Path(folder, "metrics.jsonl").write_text("".join(lines))
        ringfeed("report", folder)
        page = Page(f"{folder}/report.html")
        curves = [fields["points"] for tag, fields in page.tags if tag == "polyline"]
        return curves, [text for text in page.texts if folder not in text]

    def losses(steps, value):
        return [("loss", step, value) for step in steps]

    others = [("accuracy", epoch, epoch / 10) for epoch in range(40)]
    logged = losses(range(45), 1) + others + losses(range(20, 35), 2) + losses(range(30, 33), 3)
    shown = losses(range(20), 1) + others + losses(range(20, 30), 2) + losses(range(30, 32), 3)
    curves, texts = report("run-a", [*logged, ("loss", 32, None)])
    assert (curves, texts) == report("run-b", shown)
    assert sorted(len(curve.split()) for curve in curves) == [32, 40]


@pytest.mark.parametrize("folder", ["run-v1", "rl-v1", "images-v1/run"])
def test_stored_runs_have_reports(folder):
    ringfeed("report", ROOT / "tests/fixtures" / folder, "--out", "page.html")
    assert {"seed", "Curves"} <= set(Page("page.html").texts)
    assert "no run's folder" in refusal("report", ".")


def test_bash_completes_a_flag():
    ask = (
        "COMP_WORDS=(ringfeed train --strat) COMP_CWORD=2; _ringfeed ringfeed --strat train; echo $COMPREPLY"
    )
    script = f"{ringfeed('completions', 'bash').stdout}\n{ask}"
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout == "--strategy\n"
