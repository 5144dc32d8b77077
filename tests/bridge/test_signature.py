import random

import numpy as np
import pytest

from jaxops._bridge.declare.signature import Signature


def write(cores, rng):
    def space():
        return " " * rng.randrange(2)

    groups = ["(" + ",".join(space() + str(d) + space() for d in core) + ")" for core in cores]
    return ",".join(space() + group + space() for group in groups)


def random_cores(rng):
    dims = ["n", "m", "k2", "_batch", 0, 3, 12]
    return tuple(tuple(rng.choices(dims, k=rng.randrange(4))) for _ in range(rng.randrange(1, 4)))


def test_reads_back_what_was_written():
    rng = random.Random(0)
    for _ in range(2000):
        inputs, results = random_cores(rng), random_cores(rng)
        text = f"{write(inputs, rng)}->{write(results, rng)}"
        assert Signature.parse(text) == Signature(inputs, results)


def test_mutated_signatures_agree_with_numpy_or_are_refused():
    rng, accepted = random.Random(1), 0
    for _ in range(20000):
        text = list(f"{write(random_cores(rng), rng)}->{write(random_cores(rng), rng)}")
        for _ in range(rng.randrange(1, 3)):
            at = rng.randrange(len(text))
            text[at : at + rng.randrange(2)] = rng.choice(["", *"(),->?n1 \n\0é²."])
        text = "".join(text)
        try:
            signature = Signature.parse(text)
        except ValueError as error:
            assert "is not valid" in str(error)
            continue
        accepted += 1
        inputs, results = np.lib._function_base_impl._parse_gufunc_signature(text.replace(" ", ""))
        expected = [tuple(int(d) if d.isdigit() else d for d in c) for c in (*inputs, *results)]
        assert [*signature.inputs, *signature.results] == expected
    assert accepted > 1000


@pytest.mark.parametrize(
    "text", ["(" + " " * 3000 + "!", "(" + "n ," * 3000 + "!", "() ," * 3000, 3]
)
def test_refuses_long_nonsense(text):
    with pytest.raises(ValueError, match="is not valid"):
        Signature.parse(text)
