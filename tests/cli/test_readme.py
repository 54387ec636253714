import re
import shlex
from pathlib import Path

README = (Path(__file__).parents[2] / "README.md").read_text()


def test_the_examples_work_word_for_word(tvm_tf):
    (program,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    exec(program, {})
    commands = re.findall(r"^tvm-tf (.*)", README, re.MULTILINE)
    assert commands
    for command in commands:
        outcome = tvm_tf(*shlex.split(command, comments=True))
        assert outcome.code == 0, outcome.err
