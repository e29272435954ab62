import pytest
import transformer_engine

from te_quant import diagnosis
from te_quant.cli import main
from te_quant.cli.doctor import doctor
from te_quant.patches import te_pass


def test_it_passes_on_this_release(capsys):
    doctor()
    printed = capsys.readouterr().out
    assert transformer_engine.__version__.partition("+")[0] in printed
    assert printed.count(" ok ") == 10


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "failing"),
    [
        (te_pass, "as_operand", lambda value, weight: weight, "te.Linear, te.LayerNormLinear, te.LayerNormMLP, te.Gr"),
        (te_pass.MlpPass, "activated", lambda self, output: None, "te.LayerNormMLP;"),
        (diagnosis, "_te", lambda: __import__("no_such_library"), "te.Linear"),
    ],
    ids=["weights", "one-input", "import"],
)
def test_it_notices_a_fault(owner, name, replacement, failing, monkeypatch):
    monkeypatch.setattr(owner, name, replacement)
    monkeypatch.setattr("sys.argv", ["te-quant", "doctor"])
    with pytest.raises(SystemExit, match=f"^error: .*failed for {failing}"):  # which exits with 1
        main()
