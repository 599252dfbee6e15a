"""The files that ship with powersig: measured H200 features and the model fitted on them."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries traces/ and models/ inside the package. In a checkout they lie beside it.
_ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

EMBEDDED_TABLES = (_ROOT / "traces" / "llm-corpus.csv", _ROOT / "traces" / "small-model-corpus.csv")
SHIPPED_MODEL = _ROOT / "models" / "h200.json"
# Those of earlier releases, which their signed reports name by hash.
EARLIER_MODELS = tuple(sorted((_ROOT / "models" / "earlier").glob("*.json")))
EMBEDDED_HARDWARE: dict[str, str | None] = {"device": "NVIDIA H200 NVL", "probe": "Rogowski coil"}
