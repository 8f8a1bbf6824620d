"""Steps each copy of an environment in a process of its own.

Gymnasium's `AsyncVectorEnv` isn't used. It loses a last observation that a reset overwrites, hangs
on an error that can't be pickled, and leaves a busy process behind when the trainer is killed.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import optree

from tf_policy_dists.training.envs.copies import as_copy
from tf_policy_dists.training.envs.environment import EnvironmentDiedError

SECONDS_TO_CLOSE = 5.0


class SubprocessCopies:
    """Copies that step at the same time. After an error, only `close` may be called.

    Args:
        make: Makes one copy.
        count: How many copies to make.
        env_kwargs: The arguments that `make` holds, so that an error can name one.
    """

    def __init__(
        self, make: Callable[[], gymnasium.Env], count: int, env_kwargs: Mapping[str, Any] | None
    ) -> None:
        self._workers: list[tuple[multiprocessing.Process, Any]] = []
        is_forked = multiprocessing.get_start_method() == "fork"
        maker = make if is_forked else _pickled_maker(make, env_kwargs or {})
        try:
            for _ in range(count):
                connection, workers_end = multiprocessing.Pipe()
                # Not a daemon, because a daemon can't start a simulator's own processes.
                process = multiprocessing.Process(target=_serve, args=(maker, workers_end))
                process.start()
                workers_end.close()
                self._workers.append((process, connection))
            self._replies()
        except BaseException as error:
            self.close()
            if isinstance(error, EnvironmentDiedError) and not is_forked:
                error.add_note(
                    "Each new process imports the main script, so call `train` under "
                    '`if __name__ == "__main__":`.'
                )
            raise

    def ask(self, name: str, *arguments: Any) -> Sequence[Any]:
        """Returns each copy's attribute `name`, or the result of calling it if it is a method."""
        return self._ask_each([(name, *arguments)] * len(self._workers))

    def ask_one(self, index: int, name: str, *arguments: Any) -> Any:
        with contextlib.suppress(ConnectionError):  # `_reply` reports a dead process.
            self._workers[index][1].send((name, *arguments))
        return self._reply(index)

    def start(self, seed: int) -> Sequence[Any]:
        return self._ask_each([("start", seed + index) for index in range(len(self._workers))])

    def advance(self, actions: Sequence[Any]) -> Sequence[Any]:
        return self._ask_each([("advance", action) for action in actions])

    def close(self) -> None:
        """Asks each process to end, then interrupts those that remain, and then kills them."""
        self._send([None] * len(self._workers))
        for end in (multiprocessing.Process.terminate, multiprocessing.Process.kill):
            deadline = time.monotonic() + SECONDS_TO_CLOSE
            for process, _ in self._workers:
                process.join(max(deadline - time.monotonic(), 0))
                end(process)
        for process, connection in self._workers:
            process.join()
            connection.close()
        self._workers = []

    def _ask_each(self, requests: Sequence[Any]) -> list[Any]:
        self._send(requests)
        return self._replies()

    def _send(self, requests: Sequence[Any]) -> None:
        for (_, connection), request in zip(self._workers, requests, strict=True):
            with contextlib.suppress(ConnectionError):  # `_reply` reports a dead process.
                connection.send(request)

    def _replies(self) -> list[Any]:
        return [self._reply(index) for index in range(len(self._workers))]

    def _reply(self, index: int) -> Any:
        process, connection = self._workers[index]
        try:
            # A dead process's pipe stays open if a process that it started has inherited it.
            while not connection.poll(1):
                if not process.is_alive():
                    raise EOFError
            result, remote_traceback = connection.recv()
        except (EOFError, OSError):
            process.join(1)
            raise EnvironmentDiedError(
                f"The process of copy {index} of the environment died with exit code "
                f"{process.exitcode}. A negative code is a signal: -9 often means that memory ran "
                "out, and -11 is a crash in native code."
            ) from None
        if remote_traceback is not None:
            raise result from RuntimeError(f"In the process of copy {index}:\n{remote_traceback}")
        return result


def _pickled_maker(make: Callable[[], gymnasium.Env], env_kwargs: Mapping[str, Any]) -> bytes:
    try:
        return cloudpickle.dumps(make)
    except Exception as error:
        keys = [key for key, value in env_kwargs.items() if not _can_be_sent(value)]
        part = f"env_kwargs[{keys[0]!r}]" if keys else "The function that makes the environment"
        raise ValueError(
            f"{part} can't be sent to a process that starts by "
            f"{multiprocessing.get_start_method()!r}: {error}. Create that object inside the "
            "function that makes the environment, or leave `subprocesses` off."
        ) from error


def _seed_global_generators(seed: int) -> None:
    """Forked processes inherit one global random state, and would play the same episodes."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _serve(maker: Callable[[], gymnasium.Env] | bytes, connection: Any) -> None:
    """A worker's whole life. Each reply is (result, None) or (error, its traceback)."""
    # A terminal sends Ctrl-C to every process. The trainer saves first, and then closes the copies.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    env = None
    try:
        env = as_copy((pickle.loads(maker) if isinstance(maker, bytes) else maker)())
        connection.send((None, None))
        while (request := connection.recv()) is not None:
            if request[0] == "start":
                _seed_global_generators(request[1])
            connection.send_bytes(_pickled_reply(env.ask(*request)))
    except Exception as error:
        with contextlib.suppress(ConnectionError):
            connection.send((_sendable(error), traceback.format_exc()))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if env is not None:
            env.close()


def _pickled_reply(result: Any) -> bytes:
    try:
        pickle.loads(data := pickle.dumps((result, None)))
    except Exception:
        return cloudpickle.dumps((optree.tree_map(_itself_or_text, result), None))
    return data


def _itself_or_text(value: Any) -> Any:
    """An `info` may hold what can't leave its process, such as a lock."""
    return value if _can_be_sent(value) else f"<{type(value).__name__}>"


def _can_be_sent(value: Any) -> bool:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _end_with_parent() -> None:
    """Ends this worker if the trainer is killed, even in the middle of a step."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_CLOSE)
    os._exit(1)
