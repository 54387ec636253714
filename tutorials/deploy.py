"""Compile a SavedModel to one file, and run that without TensorFlow: from Python, then from C++."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tvm
import tvm_ffi

import tvm_tf_frontend as ttf


class Classifier(tf.Module):
    def __init__(self):
        self.hidden = tf.Variable(tf.random.normal([4, 512]))
        self.last = tf.Variable(tf.random.normal([512, 100], stddev=0.05))

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="features")])
    def classify(self, features):
        return {"scores": tf.nn.softmax(tf.nn.relu(features @ self.hidden) @ self.last)}


def numbers_printed_by(*command):
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return np.array(output.split(), np.float32)


scratch = tempfile.TemporaryDirectory()
saved_model, library, program = (
    Path(scratch.name, name) for name in ("saved_model", "model.so", "run_model")
)
classifier = Classifier()
tf.saved_model.save(classifier, saved_model, signatures=classifier.classify)
expected = classifier.classify([[0.5, -1.0, 2.0, 0.25]])["scores"][0]

# 1. Compile. The command `tvm-tf compile saved_model -o model.so --shape 'features:[1,4]'` does the same.
#    The default target is this very CPU. For other machines, name a level: target="x86-64-v3".
ttf.compile(saved_model, shape={"features": [1, 4]}).save(library)

# 2. Run it from a Python that never imports TensorFlow.
SERVE = """
import sys
import tvm_tf_frontend as ttf

model = ttf.load(sys.argv[1])
print(*model.run({"features": [[0.5, -1.0, 2.0, 0.25]]})["scores"][0])
assert "tensorflow" not in sys.modules
"""
np.testing.assert_allclose(numbers_printed_by(sys.executable, "-c", SERVE, library), expected, rtol=1e-3)
print("Python, without TensorFlow, gives TensorFlow's answer.")

# 3. Run it from C++, which needs only TVM's runtime libraries.
if not shutil.which("c++"):
    print("There is no C++ compiler here, so the last step is left out.")
    sys.exit()
runtime, ffi = Path(tvm.__file__).parent, Path(tvm_ffi.__file__).parent
source = Path(__file__).with_name("run_model.cc")
folders = [f"-L{root}/lib" for root in (runtime, ffi)] + [f"-Wl,-rpath,{runtime}/lib:{ffi}/lib"]
flags = [f"-I{ffi}/include", *folders]
libraries = ["-Wl,--no-as-needed", "-ltvm_ffi", "-ltvm_runtime", "-ltvm_runtime_extra"]
subprocess.run(["c++", "-std=c++17", source, "-o", program, *flags, *libraries], check=True)
np.testing.assert_allclose(
    numbers_printed_by(program, library, "0.5", "-1", "2", "0.25"), expected, rtol=1e-3
)
print("C++ gives TensorFlow's answer.")
