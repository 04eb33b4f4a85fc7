import os
import signal
import sys
import time

import pytest

from kvchat.system.interrupts import Interrupts, cleaning_up, exit_at_once, interruptible, uninterrupted


def ctrl_c(events, name):
    signal.raise_signal(signal.SIGINT)
    events.append(name)


def test_ctrl_c_waits_for_the_end_of_the_outermost_block():
    events = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        with uninterrupted():
            ctrl_c(events, "inner")
        events.append("outer")
    assert events == ["inner", "outer"]


def test_one_that_waits_stops_the_next_long_work_once():
    events = []
    with uninterrupted():
        ctrl_c(events, "bookkeeping")
        with pytest.raises(KeyboardInterrupt):
            interruptible(events.append, "pass")
    assert events == ["bookkeeping"]


def test_a_second_does_not_break_into_the_clean_up():
    events = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        try:
            interruptible(ctrl_c, events, "pass")
        finally:
            ctrl_c(events, "clean-up")
    assert events == ["clean-up"]


def test_kill_is_not_lost_when_it_lands_in_a_finaliser(monkeypatch):
    class Collected:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.001)

    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    usual, interrupts = signal.getsignal(signal.SIGINT), Interrupts()
    interrupts.take_over_ctrl_c()
    try:
        with pytest.raises(KeyboardInterrupt), interrupts.ending_gently(on_ctrl_c=False):
            Collected()
            for _ in range(1000):
                time.sleep(0.01)
    finally:
        signal.signal(signal.SIGINT, usual)


def test_an_abrupt_exit_still_cleans_up(monkeypatch):
    events = []
    monkeypatch.setattr(os, "_exit", events.append)
    with cleaning_up(lambda: events.append("terminal")):
        exit_at_once(1)
        assert events == ["terminal", 1]
