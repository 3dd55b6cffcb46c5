import asyncio
import signal
import threading
import time

import pytest

from jori.infra.concurrency import run_loop
from jori.infra.signals import handling_signals, saved_handlers, stop_deferred, stop_requested


def test_a_signal_in_a_callback_of_the_event_loop_cancels_the_work_and_lets_it_clean_up():
    cleaned = []

    async def work():
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGTERM)
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            cleaned.append(True)
            raise

    with pytest.raises(KeyboardInterrupt), handling_signals():
        run_loop(work())
    assert cleaned and not stop_requested()


def test_one_request_that_is_delivered_twice_is_not_a_second_signal(monkeypatch):
    monkeypatch.setattr("jori.infra.signals._DUPLICATE_SECONDS", 3600)
    events = []
    with pytest.raises(KeyboardInterrupt), handling_signals(), stop_deferred(lambda: events.append("requested")):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        events.append("finished")
    assert events == ["requested", "finished"]


def test_a_signal_that_nohup_ignores_stays_ignored():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with handling_signals():
            signal.raise_signal(signal.SIGHUP)
            assert not stop_requested()
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_saved_handlers_come_back_after_a_library_has_installed_its_own():
    with pytest.raises(KeyboardInterrupt), handling_signals():
        restore = saved_handlers()
        signal.signal(signal.SIGTERM, lambda *_: None)
        restore()
        signal.raise_signal(signal.SIGTERM)


def test_a_signal_that_lands_in_a_finalizer_still_stops_the_run():
    class Interrupted:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt), handling_signals():
        Interrupted()
        time.sleep(60)


def test_a_signal_that_lands_in_the_making_of_a_class_is_still_an_interrupt():
    class Interrupted:
        def __set_name__(self, *_):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt), handling_signals():
        type("Model", (), {"field": Interrupted()})


def test_a_thread_that_fails_is_reported_unless_the_run_is_stopping(monkeypatch):
    monkeypatch.setattr(threading, "excepthook", (reported := []).append)

    def fail_in_a_thread():
        (thread := threading.Thread(target=int, args=["x"])).start()
        thread.join()

    with pytest.raises(KeyboardInterrupt), handling_signals():
        fail_in_a_thread()
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            fail_in_a_thread()
    assert len(reported) == 1
