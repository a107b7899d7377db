"""Which weights a model needs and its file lacks. ComfyUI leaves those as uninitialised memory."""

import re
from collections.abc import Collection

from ..records.journal import decision
from .identity import bad_file

_ALWAYS_RUN = frozenset(
    "final_layer out head proj_out norm_out middle_block img_in txt_in time_in time_embed time_embedding "
    "time_projection text_embedding patch_embedding t_embedder x_embedder context_embedder".split()
)
_BLOCK = re.compile(r"^(\w*(?:blocks|layers))\.\d+\.")


@decision("completeness")
def check_complete(name: str, missing: Collection[str], present: Collection[str]) -> list[str]:
    """Raise if a denoiser lacks a weight that every pass uses. Returns the other missing names.

    Models declare parts that some files rightly omit, so only two kinds count: a weight of an input or output
    layer, and one that other blocks of the same stack have.
    """
    stacked = {_BLOCK.sub(r"\1.N.", key) for key in present}
    vital = [
        key
        for key in missing
        if key.endswith(".weight") and (key.partition(".")[0] in _ALWAYS_RUN or _BLOCK.sub(r"\1.N.", key) in stacked)
    ]
    if vital:
        raise bad_file(
            name,
            f"lacks weights that the model needs: {listing([*vital, *(key for key in missing if key not in vital)])}",
            "It would sample noise or NaN. Download it again, or redo the merge or conversion that made it.",
        )
    return list(missing)


def listing(names: Collection[str]) -> str:
    """The first few names, and how many more there are."""
    shown = list(names)[:6]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")
