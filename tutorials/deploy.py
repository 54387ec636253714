"""Compile a SavedModel to one file, and run that without TensorFlow: from Python, as a wheel, and from C."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import tvm_tf_frontend as ttf


class Classifier(tf.Module):
    def __init__(self):
        self.hidden = tf.Variable(tf.random.normal([4, 512]))
        self.last = tf.Variable(tf.random.normal([512, 100], stddev=0.05))

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="features")])
    def classify(self, features):
        return {"scores": tf.nn.softmax(tf.nn.relu(features @ self.hidden) @ self.last)}


def run(*command):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def check(who, printed):
    np.testing.assert_allclose(np.array(printed.split(), np.float32), expected, rtol=1e-3)
    print(f"{who} gives TensorFlow's answer.")


scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)
classifier = Classifier()
tf.saved_model.save(classifier, folder / "saved_model", signatures=classifier.classify)
expected = classifier.classify([[0.5, -1.0, 2.0, 0.25]])["scores"][0]

# 1. Compile. The command `tvm-tf compile saved_model -o libmodel.so` does the same.
#    The default target is this very CPU. For other machines, name a level: target="x86-64-v3".
model = ttf.compile(folder / "saved_model")
model.save(folder / "libmodel.so")

# 2. Run it from a Python that never imports TensorFlow.
SERVE = """
import sys
import tvm_tf_frontend as ttf

model = ttf.load("libmodel.so")
print(*model.run({"features": [[0.5, -1.0, 2.0, 0.25]]})["scores"][0])
assert "tensorflow" not in sys.modules
"""
check("Python, without TensorFlow,", run(sys.executable, "-c", SERVE))

if not model.manifest.is_native:
    print("The wheel and the C API need Linux and a C compiler, so they are left out.")
    sys.exit()
TVM_TF = sys.executable, "-m", "tvm_tf_frontend"

# 3. Make a wheel, which needs only NumPy. `pip install` would unpack it in just this way.
run(*TVM_TF, "compile", "libmodel.so", "--emit", "wheel", "--name", "my_model", "-o", "dist")
(wheel,) = folder.glob("dist/*.whl")
shutil.unpack_archive(wheel, folder, "zip")
USE_WHEEL = """
import sys
import my_model

print(*my_model.load()([[0.5, -1.0, 2.0, 0.25]])[0])
assert "tvm_tf_frontend" not in sys.modules
"""
check(wheel.name, run(sys.executable, "-c", USE_WHEEL))

# 4. Run it from C, which needs only the library. The header begins with the model's inputs and outputs.
run(*TVM_TF, "compile", "libmodel.so", "--emit", "header", "-o", "model.h")
source = Path(__file__).resolve().with_name("run_model.c")
run("cc", source, "-I.", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN", "-o", "run_model")
check("C", run("./run_model"))
