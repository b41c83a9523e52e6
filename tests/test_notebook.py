"""A real Jupyter kernel."""

import importlib.util
import json

import pytest

from tests.support.docs import blocks

CLIENT = """
    import json, sys
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready()
    shown = []

    def show(message):
        content = message["content"]
        shown[-1] += content.get("text") or content.get("evalue") or content.get("data", {}).get("text/plain", "")

    for cell in sys.argv[1:]:
        shown.append("")
        client.execute_interactive(cell, output_hook=show, stop_on_error=False)
    client.stop_channels()
    manager.shutdown_kernel()
    with open("shown.json", "w") as file:
        json.dump(shown, file)
"""


@pytest.mark.slow
def test_one_rank_trains_and_more_are_told_to_use_a_script(cpu_script):
    two = blocks("python")["README.md:0"]
    one = two.replace("device=[0, 1]", "device=0")
    cpu_script.write(CLIENT)
    cpu_script.run("train.py", two, one, "print(model(torch.eye(8))[:, 0].round().int().tolist())", one, two)
    refused, first, learnt, second, refused_later = json.loads((cpu_script.folder / "shown.json").read_text())
    assert "put the code in a file" in refused and "put the code in a file" in refused_later
    assert learnt == "[1, 0, 0, 0, 0, 0, 0, 0]\n"
    for output in (first, second):
        assert "Strategy:" in output and "Warning" not in output, output
        assert "loss" in output or importlib.util.find_spec("ipywidgets")  # a widget's bar is not text
