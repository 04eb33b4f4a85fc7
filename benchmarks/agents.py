"""The real Codex and Claude Code against `kvchat serve`, each with an empty home folder.

    python -m benchmarks.agents [codex|claude ...]

They must be on the PATH. Granite 4 reads each prompt, but is too small to work as an agent, so its replies are
scripted: a call of the shell, and then a text. Each agent runs twice, with a restart of the server between.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .running import choose, header, processor, row
from .serving import GRANITE, started

COMMAND = "cat note.txt"
NOTE = "The door opens at 7319."


def _serve_scripted(log: str, tool: str, argument: str) -> None:
    """In the server's process. It logs each request's usage."""
    import pytest

    from kvchat.cli import main
    from kvchat.server.job import Job
    from kvchat_weights import hub
    from tests.scripts import Script

    patch = pytest.MonkeyPatch()
    script = Script(patch, hub.cached(GRANITE))
    call = json.dumps({"name": tool, "arguments": {argument: COMMAND}})
    start = Job.start
    summary = Job._summary

    def scripted_start(job: Job, engine: Any) -> Any:
        has_result = NOTE in str(job.asked.prompts)
        script.say((NOTE if has_result else f"<tool_call>\n{call}\n</tool_call>") + "<|end_of_text|>")
        return start(job, engine)

    def logged_summary(job: Job) -> Any:
        made = summary(job)
        with Path(log).open("a") as file:
            print(made.prompt_tokens, made.cached_tokens, made.written_tokens, made.first.timings.prefill_s, file=file)
        return made

    patch.setattr(Job, "start", scripted_start)
    patch.setattr(Job, "_summary", logged_summary)
    main()


def _measure(name: str, tool: str, argument: str, invoke: Callable[[str], tuple[list[str], dict[str, str]]]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["KVCHAT_HOME"] = str(folder / "kvchat")
        (folder / "note.txt").write_text(NOTE)
        log = folder / "log"
        program = f"import benchmarks.agents as it; it._serve_scripted({str(log)!r}, {tool!r}, {argument!r})"
        for when, question in (("", "What does the note say?"), (" after a restart", "Read note.txt to me.")):
            log.write_text("")
            home = folder / "home"
            home.mkdir()
            with started(sys.executable, "-c", program, "serve", "-m", GRANITE, "--disk-cache") as server:
                command, variables = invoke(f"http://127.0.0.1:{server.port}")
                environment = {"PATH": os.environ["PATH"], "HOME": str(home), **variables}
                done = subprocess.run(
                    [*command, question], cwd=folder, env=environment, input="", capture_output=True, text=True
                )
            shutil.rmtree(home)
            if done.returncode or NOTE not in done.stdout:
                sys.exit(f"{name} did not finish its turn:\n{done.stdout}{done.stderr}")
            known = 0
            for which, line in zip(("first", "second"), log.read_text().splitlines(), strict=True):
                prompt, cached, written, seconds = map(float, line.split())
                new = f", of which {prompt - known:,.0f} are new" if known else ""
                computed = f"computes {prompt - cached:,.0f}{new}, in {seconds:.1f} s"
                row(f"{name}, {which} request{when}", f"{cached / prompt:.1%} of {prompt:,.0f} cached; {computed}")
                known = int(prompt + written) - 1  # the last token has not been through the model


def codex() -> None:
    def invoke(url: str) -> tuple[list[str], dict[str, str]]:
        provider = f'model_providers.kvchat={{name="kvchat", base_url="{url}/v1"}}'
        settings = ["-c", "model_provider=kvchat", "-c", provider, "-m", "kvchat"]
        return ["codex", "exec", "--skip-git-repo-check", *settings], {}

    _measure("Codex", "exec_command", "cmd", invoke)


def claude() -> None:
    def invoke(url: str) -> tuple[list[str], dict[str, str]]:
        return ["claude", "-p"], {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_MODEL": "kvchat", "ANTHROPIC_API_KEY": "none"}

    _measure("Claude Code", "Bash", "command", invoke)


if __name__ == "__main__":
    measures = choose((codex, claude), sys.argv[1:], __doc__)
    print(processor())
    header("What", "Result")
    for measure in measures:
        measure()
