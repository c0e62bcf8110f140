"""Runs both sides in processes of their own, so that neither can hang or end the run.

A deadline is a value of `time.monotonic()`.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

Json = dict[str, Any]

# The deadline of a run without a time limit.
NEVER = time.monotonic() + 7 * 24 * 3600


class Failure(Exception):
    """One piece of work gave no result. Its text is for the reader of the output."""


def seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.0)


@dataclass
class Output:
    """What a command printed, even if it then failed."""

    text: str
    problem: str | None

    def checked(self) -> str:
        if self.problem:
            raise Failure(self.problem)
        return self.text

    def records(self) -> list[Json]:
        """The JSON lines, without a last one that was cut off or a driver's chatter."""
        lines = self.text.split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def checked_records(self) -> list[Json]:
        self.checked()
        return self.records()


def run(command: list[str], deadline: float) -> Output:
    if not seconds_until(deadline):
        return Output("", "no time was left for it")
    try:
        done = subprocess.run(
            command, capture_output=True, timeout=seconds_until(deadline), check=False
        )
    except subprocess.TimeoutExpired as late:
        return Output(
            (late.stdout or b"").decode(errors="replace"), "it ran out of time"
        )
    except OSError as error:
        return Output("", f"cannot run {command[0]}: {error.strerror}")
    ending = " ".join(done.stderr.decode(errors="replace").strip().splitlines()[-3:])
    problem = f"exit status {done.returncode}: {ending}" if done.returncode else None
    return Output(done.stdout.decode(errors="replace"), problem)


def serve(module: str, connection: Connection) -> None:
    if sys.platform != "win32":
        os.setsid()  # A group of its own, so that its compilers can be ended with it.
    os.dup2(2, 1)  # The run's stdout is for results.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = connection.recv()
            try:
                result = getattr(importlib.import_module(module), function)(*arguments)
            except Exception as error:  # noqa: BLE001 (a peer may fail in any way)
                text = " ".join(f"{type(error).__name__}: {error}".split())
                result = Failure(text[:300])
            connection.send(result)


class Worker:
    """Calls a module's functions in another process, which starts on the first call.

    Any failure ends that process, since a failed CUDA call can spoil all later ones.
    """

    def __init__(self, module: str = "steps") -> None:
        self.module = module
        self.process: multiprocessing.process.BaseProcess | None = None

    def send(self, function: str, *arguments: object) -> None:
        if self.process is None:
            # Python cleans up after a worker that is killed, and need not warn of that.
            os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
            # CUDA does not survive a fork.
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=serve, args=(self.module, theirs))
            self.process.start()
            theirs.close()
        # If the process has died, `receive` says so.
        with contextlib.suppress(ConnectionError):
            self.connection.send((function, arguments))

    def receive(self, deadline: float) -> Any:
        try:
            in_time = self.connection.poll(seconds_until(deadline))
            result = (
                self.connection.recv() if in_time else Failure("it ran out of time")
            )
        except (EOFError, OSError):
            result = Failure("its process died")
        if isinstance(result, Failure):
            self.close()
            raise result
        return result

    def call(self, deadline: float, function: str, *arguments: object) -> Any:
        if not seconds_until(deadline):
            raise Failure("no time was left for it")
        self.send(function, *arguments)
        return self.receive(deadline)

    def close(self) -> None:
        if self.process is None:
            return
        if sys.platform != "win32" and self.process.pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join(timeout=5)
        self.connection.close()
        self.process = None


def exit_on_sigterm() -> None:
    """Makes `kill` unwind the program as Ctrl-C does, so that its workers are closed."""
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
