"""Self-contained HTML pages. Templates lie in `templates/` and extend `base.html`.

Everything that a template prints is escaped, and the page's content security policy allows no script and no outside
resource, so names and declarations from strangers stay text.
"""

import base64
import io
import unicodedata
from functools import cache
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from powersig import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Control and formatting characters, such as the one that makes text run backwards, and halves of surrogate pairs.
_UNSEEN = ("Cc", "Cf", "Cs")


def render_page(template: str, **values: Any) -> bytes:
    """Fill a template. It can use the filters `picture` (a figure, with its description) and `percent`."""
    return _environment().get_template(template).render(values).encode()


def _picture(figure: "Figure", description: str) -> Markup:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", metadata={"Software": None})
    data = base64.b64encode(stream.getvalue()).decode()
    return Markup('<img src="data:image/png;base64,{}" alt="{}">').format(data, _visible(description))


def _percent(share: float | None, places: int = 1) -> str:
    return "unknown" if share is None or share != share else f"{share:.{places}%}"


def _visible(value: Any) -> Any:
    """Spell out the characters that would hide or reorder text."""
    if isinstance(value, Markup) or str(value).isprintable():
        return value
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in _UNSEEN and each != "\n" else each for each in str(value)
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("powersig.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(picture=_picture, percent=_percent)
    environment.globals["powersig_version"] = __version__
    return environment
