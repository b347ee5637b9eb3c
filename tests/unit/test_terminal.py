"""The ranks' output and our messages share a terminal."""

import os
import sys
import threading

from autotest._runs.launching import terminal


def test_the_words_of_an_unbuffered_print_come_as_one_line(monkeypatch):
    monkeypatch.setattr(terminal, "_FOR_LINE_END", 600)
    source, sink = os.pipe()
    lines = terminal.whole_lines(source)
    os.write(sink, b"step 1\nstep")
    assert next(lines) == b"step 1\n"
    threading.Timer(0.01, os.write, (sink, b" 2\nno end")).start()
    assert next(lines) == b"step 2\n"
    os.close(sink)
    assert list(lines) == [b"no end"]
    os.close(source)


def test_a_prompt_is_shown_though_its_line_has_no_end():
    source, sink = os.pipe()
    os.write(sink, b"(Pdb) ")
    assert next(terminal.whole_lines(source)) == b"(Pdb) "
    os.close(sink)
    os.close(source)


def test_a_message_does_not_go_on_a_progress_bars_line(capfd):
    terminal.pass_on(b"\r 50%", sys.stdout)
    terminal.show("a finding")
    terminal.show("another")
    assert capfd.readouterr().out == "\r 50%\na finding\nanother\n"
