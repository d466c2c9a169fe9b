"""A stand-in for `python` that has torch imported already, so that a rehearsal takes a second rather than ten.

As a server it forks for each request, and the child begins as a new interpreter would under a rehearsal.
As a client it passes its arguments, environment and output to the server, and ends with the child's status.
"""

import json
import os
import socket
import sys


def ask(address, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\0{address}")
        socket.send_fds(connection, [json.dumps([arguments, dict(os.environ), os.getcwd()]).encode()], [1, 2])
        sys.exit(int(connection.recv(8) or 1))


def serve(address):
    import ast
    import gc
    import signal

    import safetensors.torch
    import torch

    import resumable._tools.rehearse.probe  # noqa: F401

    torch.optim.SGD([torch.zeros(1)])
    for name in ("serialize_file", "safe_open"):  # As if it had been imported after the guard was in place.
        setattr(safetensors.torch, name, lambda *args, name=name, **kwargs: getattr(safetensors, name)(*args, **kwargs))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"\0{address}")
        server.listen()
        print("ready", flush=True)
        while True:
            connection = server.accept()[0]
            request, files, *_ = socket.recv_fds(connection, 1 << 20, 2)
            arguments, environment, folder = json.loads(request)
            with open(os.path.join(folder, arguments[0])) as script:
                imports = [n for n in ast.parse(script.read()).body if isinstance(n, (ast.Import, ast.ImportFrom))]
            for node in imports:
                if ast.unparse(node).split()[1].partition(".")[0] in (
                    "lightning",
                    "transformers",
                    "accelerate",
                    "resumable",
                ):
                    exec(ast.unparse(node), {})
            gc.freeze()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                run(connection, files, arguments, environment, folder)
            connection.close()
            for file in files:
                os.close(file)


def run(connection, files, arguments, environment, folder):
    import runpy
    import tempfile
    import traceback

    import numpy as np
    import torch

    os.dup2(files[0], 1), os.dup2(files[1], 2)
    os.environ.clear(), os.environ.update(environment), os.chdir(folder)
    torch.seed(), np.random.seed()
    tempfile.tempdir, sys.argv, status = None, arguments, 0
    sys.path[:1] = [os.path.dirname(os.path.abspath(arguments[0])), environment["PYTHONPATH"].split(os.pathsep)[0]]
    try:
        runpy.run_path(os.path.join(sys.path[1], "sitecustomize.py"))
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    connection.send(str(status).encode())
    os._exit(0)
