"""Each example runs as a script, and `check_op` passes its op."""

import pathlib
import re
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest
import skimage
from PIL import Image
from support import assert_close, normal

from jaxops.testing import check_op

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("default_promotion")]


def load(name, run_name="example"):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=run_name)


def launch(name, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_bessel():
    check_op(load("bessel", "__main__")["bessel_j"], normal(5), order=2)


def test_linear_operator():
    check_op(load("linear_operator", "__main__")["blur"], normal(7))


def test_pde_inverse():
    check_op(load("pde_inverse", "__main__")["simulate"], normal(5) / 4)


def test_nuts_through_a_solver_that_fails():
    done = launch("nuts_ode")  # NumPyro's own code warns, which a test would take for an error.
    assert done.returncode == 0, done.stderr


def test_a_simulator_on_a_process_pool():
    done = launch("process_pool")
    assert done.returncode == 0, done.stderr


def test_mobilenet(capsys):
    load("mobilenet", "__main__")
    assert capsys.readouterr().out.count("ms a step") == 2


def test_soft_dtw():
    pytest.importorskip("numba")
    check_op(load("soft_dtw", "__main__")["soft_dtw"], normal(5), normal(4))


def test_torch_loss():
    pytest.importorskip("torch")
    example = load("torch_loss", "__main__")
    images = normal(2, 1, 1, 4, 4)
    check_op(example["feature_loss"], example["params"], *images)


def test_mxnet_softmax(capsys):
    load("mxnet_softmax", "__main__")
    assert "accuracy" in capsys.readouterr().out


def test_two_processes_train_as_one_does():
    check_op(load("data_parallel")["probit"], normal(3), normal(4, 3))
    weights = []
    for processes in (1, 2):
        done = launch("data_parallel", "--processes", processes)
        assert done.returncode == 0, done.stderr
        weights.append(np.array(re.search("weights: (.*)", done.stdout)[1].split(), float))
    assert_close(*weights)
    assert_close(weights[1], np.array([1, -0.5, 0.25]), tol=0.02)


def test_the_demos_solve():
    check_op(load("denoise")["smooth"], normal(4, 5, 3), np.exp(normal(4, 5, 2)))


def test_the_demo_takes_the_fast_transport():
    example, rng = load("denoise"), np.random.default_rng(0)
    gradient = jax.grad(lambda layers, x: example["denoise"](layers, x).sum())
    with jax.default_device(jax.devices("cpu")[0]):
        layers = [example["new_layer"](3, 5, rng)]
        text = jax.jit(gradient).lower(layers, normal(2, 8, 8, 3)).as_text()
    assert re.findall(r"@(\w*callback)", text) == ["xla_buffer_python_cpu_callback"] * 2


def test_a_short_demo_beats_the_blur_on_a_users_picture(tmp_path):
    picture, output = tmp_path / "motorcycle.png", tmp_path / "out.png"
    Image.fromarray(skimage.data.stereo_motorcycle()[0][100:260, 200:400]).save(picture)
    done = launch("denoise", "--steps", 800, "--image", picture, "--output", output)
    assert done.returncode == 0, done.stderr
    noisy, blurred, trained = map(float, re.findall(r"([\d.]+) dB", done.stdout))
    assert noisy < blurred < trained
    with Image.open(output) as written:
        assert written.size == (3 * 200, 160)


def test_the_demo_refuses_a_file_that_is_no_picture(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["denoise.py", "--image", __file__])
    with pytest.raises(SystemExit):
        load("denoise", "__main__")
    assert "Give a PNG or JPEG file" in capsys.readouterr().err
