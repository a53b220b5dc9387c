"""Messages are log records: seen by default, once, and silenced by the calling program."""

import logging
import sys

import pytest

import plbench
from plbench.base.console import progress_bar, say, warn
from tests.helpers import tiny_grid


@pytest.fixture
def logger():
    logger = logging.getLogger("plbench")
    yield logger
    logger.setLevel(logging.INFO)


def test_messages_are_printed_by_default_and_reach_a_programs_log(capsys, caplog):
    say("100% done")
    warn("%s is odd")
    assert capsys.readouterr() == ("", "100% done\nWarning: %s is odd\n")
    assert caplog.record_tuples == [("plbench", logging.INFO, "100% done"), ("plbench", logging.WARNING, "%s is odd")]


@pytest.mark.parametrize("name", [None, "plbench"])
def test_a_program_that_prints_its_log_sees_each_message_once(name, capsys):
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    logging.getLogger(name).addHandler(handler)
    try:
        warn("odd")
    finally:
        logging.getLogger(name).removeHandler(handler)
    assert capsys.readouterr().err == "WARNING odd\n"


def test_a_higher_level_silences_messages_and_progress_bars(logger, capsys):
    def work():
        say("started")
        with progress_bar("Training", 2) as bar:
            bar.refresh()
        warn("odd")
        return capsys.readouterr().err

    assert "Training:" in work()
    logger.setLevel(logging.WARNING)
    assert work() == "Warning: odd\n"
    logger.setLevel(logging.ERROR)
    assert work() == ""


@pytest.mark.slow
def test_a_workers_messages_obey_the_calling_programs_logger(logger, tmp_path, capfd, caplog):
    def chatty(logits, labels):
        say("a step")
        warn("an odd step")
        return logits.mean()

    plbench.register_method("chatty")(chatty)
    logger.setLevel(logging.WARNING)
    tiny_grid(tmp_path, "chatty", overrides={"epochs": 1}, devices="cpu,cpu")
    assert set(caplog.messages) == {"an odd step"}
    assert capfd.readouterr().err == "Warning: an odd step\n" * len(caplog.messages)
