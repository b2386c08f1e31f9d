import io
import sys
from types import SimpleNamespace

import pytest

from ogive.logging.progress import show_progress

LABEL = "[bold]dppo[/nope] {x}"


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("ogive.logging.progress.monotonic", lambda: clock.now)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    return clock


def make_metrics(steps, evaluation=None):
    row = {"time/total_timesteps": steps, "time/fps": 100.0, "rollout/ep_rew_mean": 21.5}
    return row if evaluation is None else row | {"eval/mean_reward": evaluation}


def test_library_is_silent_without_terminal(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with show_progress(LABEL, 0, 100, plain=False) as display:
        display.advance(100)
        display.update_metrics(make_metrics(100, evaluation=3.0))
    assert capsys.readouterr() == ("", "")


def test_plain_lines_are_throttled_except_evaluations_and_last(capsys, clock):
    with show_progress(LABEL, 0, 1000, plain=True) as display:
        display.update_metrics({"time/total_timesteps": 100, "time/fps": 0.0})
        display.update_metrics(make_metrics(200))
        display.update_metrics(make_metrics(300, evaluation=-3.0))
        clock.now += 60
        display.update_metrics(make_metrics(400))
        display.update_metrics(make_metrics(500))
        display.update_metrics(make_metrics(1000))
    out, err = capsys.readouterr()
    assert not err
    assert out.splitlines() == [
        f"{LABEL}  100/1,000",
        f"{LABEL}  300/1,000  return 21.5  eval -3  100 steps/s  0:00:07 left",
        f"{LABEL}  400/1,000  return 21.5  eval -3  100 steps/s  0:00:06 left",
        f"{LABEL}  1,000/1,000  return 21.5  eval -3  100 steps/s",
    ]


def test_plain_line_has_no_control_codes_and_prints_once(capsys):
    with show_progress("a\x1b[31m\nb", 0, 100, plain=True) as display:
        display.update_metrics(make_metrics(100))
    assert capsys.readouterr().out == "a [31m b  100/100  return 21.5  100 steps/s\n"


@pytest.mark.parametrize("plain", [False, True])
def test_terminal_bar_does_not_affect_stdout(capsys, monkeypatch, plain):
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())
    with show_progress(LABEL, 500, 1000, plain=plain) as display:
        assert "500/1,000" in terminal.getvalue()
        display.update_metrics(make_metrics(600, evaluation=3.0))
        display.advance(100)
        print("the user's own")
    assert LABEL in terminal.getvalue()
    assert "700/1,000  return 21.5  eval 3  100 steps/s  0:00:03 left" in terminal.getvalue()
    assert capsys.readouterr().out == "the user's own\n"


def test_bar_redraw_is_throttled_by_time(monkeypatch, clock):
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())
    with show_progress(LABEL, 0, 1000, plain=False) as display:
        drawn = terminal.getvalue()
        for _ in range(99):
            display.advance(1)
        assert terminal.getvalue() == drawn
        clock.now += 1
        display.advance(1)
        assert "100/1,000" in terminal.getvalue()


def test_keyboard_interrupt_restores_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())
    with pytest.raises(KeyboardInterrupt), show_progress(LABEL, 0, 1000, plain=False):
        raise KeyboardInterrupt
    assert terminal.getvalue().endswith("\x1b[?25h")  # shows the cursor
    assert sys.stderr is terminal


def test_notebook_updates_single_output(monkeypatch):
    frames = []
    ipython = SimpleNamespace(display=lambda _, display_id: SimpleNamespace(update=frames.append))
    monkeypatch.setitem(sys.modules, "IPython.display", ipython)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    with show_progress(LABEL, 0, 1000, plain=False) as display:
        display.update_metrics(make_metrics(1000))
    html = frames[-1]._repr_mimebundle_(None, None)["text/html"]
    assert LABEL in html
    assert "1,000/1,000  return 21.5" in html
