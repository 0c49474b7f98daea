"""Runs code in a process of its own, which is the only way to change the number of devices."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start(*arguments, devices=1, environment=None, **options):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    own = {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    environment = os.environ | own | (environment or {})
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    return subprocess.Popen(command, env=environment, text=True, **options)


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def call(function, *arguments, devices):
    code = f"from {function.__module__} import {function.__name__} as f; f(*{tuple(map(str, arguments))!r})"
    return finish(start("-c", code, devices=devices))
