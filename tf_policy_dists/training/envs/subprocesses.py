"""Supervises the child processes in which environments run: copies of one, or a Unity game.

A child answers a request with (result, None) or (error, its traceback). The request None asks it to
end. Ctrl-C doesn't reach children, so that the trainer can finish its step and save.

Gymnasium's `AsyncVectorEnv` isn't used. It loses a last observation that a reset overwrites, hangs
on an error that can't be pickled, and leaves a busy process behind when the trainer is killed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import multiprocessing.connection
import os
import pickle
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import IO, Any

import cloudpickle
import optree

from tf_policy_dists.training.envs.environment import EnvironmentDiedError

SECONDS_TO_CLOSE = 5.0


@dataclasses.dataclass
class Child:
    """A process and the connection to it. `name` starts the sentence of an error."""

    name: str
    process: multiprocessing.Process | _Program
    connection: Any

    def send(self, request: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a dead process.
            self.connection.send(request)

    def receive(self, seconds: float = math.inf) -> Any:
        """The next result. Raises the child's error, or one that says that it died or hangs."""
        deadline = time.monotonic() + seconds
        try:
            # A dead process's pipe stays open if a process that it started has inherited it.
            while not self.connection.poll(1):
                if self.process.exitcode is not None:
                    raise EOFError
                if time.monotonic() > deadline:
                    raise EnvironmentDiedError(
                        f"{self.name} hangs: it gave no answer for {seconds:g} s."
                    )
            result, remote_traceback = self.connection.recv()
        except (EOFError, OSError):
            self.process.join(SECONDS_TO_CLOSE)
            raise EnvironmentDiedError(f"{self.name} {_ending(self.process.exitcode)}.") from None
        if remote_traceback is not None:
            raise result from RuntimeError(f"{self.name} raised:\n{remote_traceback}")
        return result


def start_worker(name: str, make: Callable[[], Any] | bytes) -> Child:
    """Starts a process that makes an object, says so, and passes each request to its `ask`.

    `make` may be pickled. The object is closed however the process ends.
    """
    connection, workers_end = multiprocessing.Pipe()
    # Not a daemon, because a daemon can't start a simulator's own processes.
    process = multiprocessing.Process(target=_serve, args=(make, workers_end))
    process.start()
    workers_end.close()
    return Child(name, process, connection)


def start_program(name: str, command: Sequence[str], output: IO[bytes], seconds: float) -> Child:
    """Runs a script under another Python, and waits at most `seconds` for it to connect.

    The script must call `multiprocessing.connection.Client` with its environment variables
    TPD_ADDRESS and TPD_AUTHKEY. What it prints goes to the file `output`.
    """
    key = secrets.token_hex()
    # The default socket is in the temporary folder, and a socket's path has about 100 bytes.
    fits = os.name != "posix" or len(os.fsencode(tempfile.gettempdir())) < 64
    path = None if fits else f"/tmp/tpd-{secrets.token_hex(8)}"
    with multiprocessing.connection.Listener(path, authkey=key.encode()) as listener:
        address = str(listener.address)
        process = _Program(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | {"TPD_ADDRESS": address, "TPD_AUTHKEY": key},
            start_new_session=True,  # Out of the reach of Ctrl-C.
        )

        def give_up() -> None:
            # `accept` can't time out. A connection that ends at once lets `receive` report why.
            process.join(seconds)
            with contextlib.suppress(OSError, EOFError):  # The script has connected.
                multiprocessing.connection.Client(address, authkey=key.encode()).close()

        threading.Thread(target=give_up, daemon=True).start()
        return Child(name, process, listener.accept())


def end(children: Sequence[Child]) -> None:
    """Asks each child to end, then terminates those that remain, and then kills them."""
    for child in children:
        child.send(None)
    for stop in ("terminate", "kill"):
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        for child in children:
            child.process.join(max(deadline - time.monotonic(), 0))
            getattr(child.process, stop)()
    for child in children:
        child.process.join()
        child.connection.close()


class _Program(subprocess.Popen[bytes]):
    """A `Popen` that can be waited for like a `multiprocessing.Process`."""

    @property
    def exitcode(self) -> int | None:
        return self.poll()

    def join(self, timeout: float | None = None) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(timeout)


def _ending(code: int | None) -> str:
    if code is None:
        return "doesn't answer"
    if code >= 0:
        return f"died with exit code {code}"
    return (
        f"died of signal {-code}, with exit code {code}. Signal 9 often means that memory ran out, "
        "and 11 is a crash in native code"
    )


def _serve(make: Callable[[], Any] | bytes, connection: Any) -> None:
    """A worker's whole life."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    served = None
    try:
        served = (pickle.loads(make) if isinstance(make, bytes) else make)()
        connection.send((None, None))
        while (request := connection.recv()) is not None:
            connection.send_bytes(_pickled_reply(served.ask(*request)))
    except Exception as error:
        sent = error if can_be_sent(error) else RuntimeError(f"{type(error).__name__}: {error}")
        with contextlib.suppress(ConnectionError):
            connection.send_bytes(cloudpickle.dumps((sent, traceback.format_exc())))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if served is not None:
            served.close()


def _pickled_reply(result: Any) -> bytes:
    try:
        pickle.loads(data := pickle.dumps((result, None)))
    except Exception:
        return cloudpickle.dumps((optree.tree_map(_itself_or_text, result), None))
    return data


def _itself_or_text(value: Any) -> Any:
    """An `info` may hold what can't leave its process, such as a lock."""
    return value if can_be_sent(value) else f"<{type(value).__name__}>"


def can_be_sent(value: Any) -> bool:
    """Whether `value` survives the way to another process."""
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True


def _end_with_parent() -> None:
    """Ends this worker if the trainer is killed, even in the middle of a step."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_CLOSE)
    os._exit(1)
