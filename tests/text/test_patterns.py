"""Regular expressions against RE2."""

import random

import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.rules.lib.regex import syntax
from tvm_tf_frontend.rules.lib.regex.chains import Chain

from .support import assert_agree_on, compiled, random_texts

PIECES = [
    *"aaabbAk1 _\n.]{",
    "\u00e9",
    "\u212a",
    "\u4e2d",
    b"\xff",
    b"\xe0\x80\x80",
    b"\xed\xa0\x80",
    b"\xe4\xb8",
]
ATOMS = [
    *"aab.^$]{\u00e9",
    "[ab]",
    "[^a]",
    "[]a]",
    "[[:upper:]_]",
    r"\w",
    r"\S",
    r"\pL",
    r"\p{Han}",
    r"\x41",
    r"\141",
]
ATOMS += [r"\b", r"\B", r"\A", r"\z", r"\.", r"\n", r"\Qa.\E", "(?i:k)", "(?s:.)", "(?m:^)", "(?m:$)", "(?:)"]
REPEATS = ["", "", "", "*", "+", "?", "*?", "+?", "??", "{2}", "{0,2}", "{1,}", "{1,2}?"]
# The first is Keras's for punctuation.
CHOSEN = [r'[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']', r"(?i)\b(?P<first>a|ab|k)(b*)\B|()$", r"(|a)*(.)??"]


def random_pattern(rng, depth=2):
    def item():
        is_group = depth and rng.random() < 0.35
        opening = rng.choice(["(", "(", "(?:", "(?U:", "((?i)"])
        return (
            f"{opening}{random_pattern(rng, depth - 1)})" if is_group else rng.choice(ATOMS)
        ) + rng.choice(REPEATS)

    return "|".join("".join(item() for _ in range(rng.randint(0, 3))) for _ in range(rng.choice([1, 1, 2])))


def check(pattern, is_global=True):
    def both(x):
        replaced = tf.strings.regex_replace(x, f"(?:{pattern})()()", r"<\0|\1|\2>", is_global)
        return replaced, tf.strings.regex_full_match(x, pattern)

    rng = random.Random(0)
    assert_agree_on(both, random_texts(rng, PIECES, 1500, 6) + random_texts(rng, PIECES, 100, 80))


@pytest.mark.parametrize(
    "pattern", [CHOSEN[1], *(pytest.param(x, marks=pytest.mark.slow) for x in CHOSEN[::2])]
)
def test_chosen_patterns(pattern):
    check(pattern)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_random_patterns(seed):
    check(random_pattern(random.Random(seed)), is_global=seed % 4 > 0)


@pytest.mark.parametrize(
    "pattern, is_global",
    [
        ("a([^a])(a+)", True),
        (r"(?i)(k)()\pL", False),
        *(
            pytest.param(x, True, marks=pytest.mark.slow)
            for x in ("aa", r"[^\x00-\x{10ffff}]", "(?i)(k+)", "(.)")
        ),
    ],
)
def test_patterns_that_leave_no_choice(pattern, is_global):
    assert Chain.of(syntax.parse(pattern)[0])
    check(pattern, is_global)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_chains(seed):
    rng = random.Random(seed)
    atoms = rng.choices([x for x in ATOMS if Chain.of(syntax.parse(x)[0])], k=rng.randint(1, 2))
    atoms[:0] = [rng.choice("a\u00e9")] * (len(atoms) - 1)
    atoms[-1] += rng.choice(["", "+"])
    check("".join(rng.choice(["{}", "({})"]).format(x) for x in atoms), is_global=seed % 4 > 0)


@pytest.mark.parametrize("pattern", ["a+b", "a+?", "(a)+", "a*", "a|b", "^a", "()", "a+a+", "a" * 33, r"\wa"])
def test_a_choice_or_costly_attempts_make_no_chain(pattern):
    assert Chain.of(syntax.parse(pattern)[0]) is None


def test_a_pattern_that_makes_others_backtrack_or_rescan():
    model = compiled(lambda x: tf.strings.regex_replace(x, "(a*)*b|a", "."))
    assert model([b"a" * 1_000_000]).tolist() == [b"." * 1_000_000]


@pytest.mark.parametrize("pattern, reason", [(r"a\C", r"\\C"), (".{30}a.*", "too large")])
def test_what_is_left_out_goes_to_fallback(pattern, reason):
    def match(x):
        return tf.strings.regex_full_match(x, pattern)

    with pytest.raises(ttf.UnsupportedError, match=reason):
        compiled(match)
    texts = ["ab", "x" * 30 + "a"]
    assert compiled(match, fallback=True)(texts).tolist() == match(texts).numpy().tolist()
