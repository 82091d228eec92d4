"""A stand-in for `python SCRIPT ARGUMENTS` that saves the seconds which importing torch takes.

With no arguments, this is the server, whose standard input is a listening socket. With the socket's path, a
script and its arguments, it is a client. The server runs the script in a fork of itself, with the client's
folder and streams, and kills that fork if the client is killed.
"""

import contextlib
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import traceback


def ask_server(address, arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [json.dumps([os.getcwd(), arguments]).encode()], [0, 1, 2])
        sys.exit(int(server.recv(16)))


def wait_for_script(pid, client):
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if select.select([client], [], [], 0.02)[0]:
            os.kill(pid, signal.SIGKILL)
            break
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(BrokenPipeError):
        client.send(str(status).encode())


def serve():
    """Serves one client at a time. Only a fork returns, with its client's folder and arguments."""
    with socket.socket(fileno=os.dup(0)) as listener:
        while True:
            with listener.accept()[0] as client:
                request, streams, _, _ = socket.recv_fds(client, 4096, 3)
                pid = os.fork()
                for number, stream in enumerate(streams):
                    if pid == 0:
                        os.dup2(stream, number)
                    os.close(stream)
                if pid == 0:
                    return json.loads(request)
                wait_for_script(pid, client)


if len(sys.argv) > 1:
    ask_server(sys.argv[1], sys.argv[2:])

import torch  # noqa: E402

# The first optimiser imports much more of torch.
torch.optim.SGD([torch.zeros(1)])
gc.freeze()
folder, sys.argv = serve()
os.chdir(folder)
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
status = 0
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except Exception:
    traceback.print_exc()
    status = 1
# Unloading torch would take longer than most of the scripts.
sys.stdout.flush()
os._exit(status)
