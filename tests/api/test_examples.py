"""Every public function explains its parameters, and the examples in the docstrings run."""

import doctest
import inspect
import re

import pytest

import powersig
from powersig.api import documented, parameter_docs

FUNCTIONS = [name for name in powersig.__all__ if inspect.isfunction(getattr(powersig, name))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_its_parameters_and_an_example(name):
    function = getattr(powersig, name)
    text = inspect.getdoc(function)
    entries = re.findall(r"(?m)^\w[\w, ]*", text.partition("Parameters\n---")[2].partition("\n\n")[0])
    assert set(inspect.signature(function).parameters) <= set(" ".join(entries).replace(",", " ").split())
    assert "Examples\n--------\n>>> " in text


@pytest.mark.parametrize("name", [name for name in powersig.__all__ if ">>>" in getattr(powersig, name).__doc__])
def test_the_example_runs(name, tmp_path, monkeypatch, request):
    if name in ("trace_config", "trace_model"):
        request.getfixturevalue("torch")
    monkeypatch.chdir(tmp_path)
    value = getattr(powersig, name)
    known = {**vars(inspect.getmodule(value)), "powersig": powersig}
    example = doctest.DocTestParser().get_doctest(value.__doc__, known, name, None, 0)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def test_shared_parameters_come_in_the_order_of_the_signature_and_own_ones_win():
    def count(jobs: int, seed: int) -> int:
        """Count.

        Parameters
        ----------
        seed : int
            Its own.

        Examples
        --------
        >>> count(1, 2)
        """

    found = parameter_docs(documented()(count).__doc__)
    assert list(found) == ["jobs", "seed"]
    assert found["seed"][1].strip() == "Its own."
    assert "Returns\n" in count.__doc__ and count.__doc__.endswith(">>> count(1, 2)")
