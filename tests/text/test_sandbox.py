import signal
import sys

import pytest

from kvchat.text.sandbox import Sandbox


@pytest.fixture
def renderer():
    renderer = Sandbox()
    assert renderer.render("{{ 1 + 1 }}", {}) == {"text": "2"}
    yield renderer
    renderer.stop()


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot send SIGINT to one process")
def test_ctrl_c_leaves_the_worker_alone(renderer):
    worker = renderer._worker
    worker.send_signal(signal.SIGINT)
    assert renderer.render("{{ 2 + 2 }}", {}) == {"text": "4"}
    assert renderer._worker is worker


def test_a_worker_that_died_is_replaced_and_the_template_is_not_blamed(renderer):
    renderer._worker.kill()
    renderer._worker.wait()
    assert renderer.render("{{ 2 + 2 }}", {}) == {"text": "4"}
