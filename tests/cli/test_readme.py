import re
import shlex
from pathlib import Path

from tests.serving.support import serving

README = (Path(__file__).parents[2] / "README.md").read_text()


def test_the_examples_work_word_for_word(tvm_tf):
    (program,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    exec(program, {})
    commands = re.findall(r"^tvm-tf (.*)", README, re.MULTILINE)
    *finite, (last, *arguments) = (shlex.split(command, comments=True) for command in commands)
    assert finite and last == "serve"
    for command in finite:
        outcome = tvm_tf(*command)
        assert outcome.code == 0, outcome.err
    with serving(*arguments) as server:
        assert len(server.predict(instances=[[[1] * 8]])[1]["predictions"][0]) == 2
