"""Checks the numbers on this machine's device with XLA's real optimisations, and times the step: make check-device"""

import argparse
import concurrent.futures
import importlib.metadata
import multiprocessing
import platform
import re
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from exgrad_jax.backend import cores, shares
from exgrad_jax.backend.devices import Devices
from exgrad_jax.commands import shell
from experiments.benchmarking import timing
from tests.device import checks

PACKAGES = r"exgrad.jax|jax.*|flax|optax|orbax-checkpoint|libtpu|nvidia-(cudnn|nccl).*"


def in_new_process(function, *arguments):
    """This process never holds the device, so that each of its children can."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), shell.set_up_process) as pool:
        return pool.submit(function, *arguments).result()


def machine():
    versions = {f"{p.name} {p.version}" for p in importlib.metadata.distributions() if re.fullmatch(PACKAGES, p.name)}
    system = f"{platform.platform()}, Python {platform.python_version()}"
    return Devices().is_cpu, [f"- {timing.hardware()}; {Devices()}", f"- {system}", f"- {', '.join(sorted(versions))}"]


def figures(check):
    with tempfile.TemporaryDirectory() as folder:
        return [(what, float(measured), limit) for what, measured, limit in check(Path(folder))]


def rows(check):
    try:
        found = in_new_process(figures, check)
    except Exception as error:
        traceback.print_exc()
        last_lines = " ".join(str(error).replace("|", "/").split())[-300:]
        return [[f"{check.__name__.replace('_', ' ')}: {type(error).__name__}: {last_lines}", "", "", "FAILED"]]
    return [[what, f"{value:.2g}", f"{limit:g}", "ok" if value <= limit else "FAILED"] for what, value, limit in found]


def benchmark(is_cpu):
    """Whether it ran, and its table or its error."""
    flags = ["--model=small-cnn"] if is_cpu else ["--precisions", "mixed", "bfloat16"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "experiments.speed", "--methods=exgrad", "--rounds=3", "--peers"]
        ended = subprocess.run([*command, *flags, f"--out={folder}/speed.md"], capture_output=True, text=True)
    return ended.returncode == 0, ended.stdout if ended.returncode == 0 else f"FAILED: {ended.stderr[-1000:]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/check-device.md"), help="the report")
    started, out = time.monotonic(), parser.parse_args().out
    shares.allow_company()
    is_cpu, about = in_new_process(machine)
    write = timing.writer(
        out, "# check-device", "", *about, "", *timing.table(["check"], ["measured", "limit", "result"])
    )
    passed = True
    with concurrent.futures.ThreadPoolExecutor(1 if shares.has_tpu_support() else cores.usable_cores()) as threads:
        for table in threads.map(rows, checks.CHECKS):
            write(*map(timing.row, table))
            passed &= all(row[-1] == "ok" for row in table)
    ran, text = benchmark(is_cpu)
    verdict = "Every check passed" if passed and ran else "Some checks FAILED"
    write("", text, f"{verdict}, in {time.monotonic() - started:.0f} s.")
    print(f"The report is in {out}.")
    sys.exit(not (passed and ran))


if __name__ == "__main__":
    main()
