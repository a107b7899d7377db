"""What decides a model's answers, and what keeps something from one of them to the next."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import folder_paths
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from .foreign import home_of, is_foreign, reachable
from .sampling import HOOKED
from .survey import WITHIN_THE_MODEL, Survey, controls_of, runs_within
from .torch_insides import leaves_of

_WITHOUT_MEMORY = tuple(
    f"nodes_{name}"
    for name in "chroma_radiance freelunch hypernetwork model_advanced model_downscale model_patch nag".split()
)
"""Stock's modules whose patches within the model keep nothing, and draw no random numbers."""
_PLAIN_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
"""Another pack's kind of these only holds its weights in another way, as GGUF's do."""
_SET_FOR_A_CALL = {"sample_sigmas", "context_window", "patches_replace"}
_LONGEST_NAME = 1024


def keeps_state(guider: Any, patchers: Iterable[Any], survey: Survey) -> str | None:
    """Why stored answers cannot stand in for its models' calls. Guidance and samplers lie outside those calls."""
    patcher = guider.model_patcher
    options = guider.model_options
    inner = options["transformer_options"]
    conds = [cond for listed in guider.conds.values() for cond in listed or ()]
    if survey.stock_cache:
        return "a step cache remembers earlier steps"
    if patcher.forced_hooks or any(cond.get("hooks") for cond in conds):
        return HOOKED
    if patcher.get_additional_models_with_key("multigpu"):
        return "the model runs on several GPUs"
    around = (WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
    within = [options.get("model_function_wrapper"), *map(inner.get, WITHIN_THE_MODEL), *controls_of(guider)]
    within += map(inner.get("wrappers", {}).get, around)
    attached = reachable([*within, inner, patcher.callbacks, patcher.object_patches.get("apply_model")])
    is_patched = any(runs_within(each, options, lambda kind: issubclass(kind, _PLAIN_LAYERS)) for each in patchers)
    if is_patched or any(map(is_foreign, attached)):
        return "another pack's patch on the model may remember earlier steps"
    homes = map(home_of, reachable(within))
    if any("comfy_extras" in home and not home.endswith(_WITHOUT_MEMORY) for home in homes):
        return "a patch on the model may remember earlier steps"
    return None


def question_of(
    guider: Any, model: Any, conds: Any, x_in: Tensor, timestep: Tensor, model_options: Any
) -> tuple[object, Tensor, Tensor, list[bool]] | None:
    """From the arguments of a CALC_COND_BATCH wrapper: the model, the latent, its sigma, and the absent conditions.

    None if the call's options have more than the run's, as when a sampler keeps a cache of frames for the model.
    """
    inner = model_options["transformer_options"]
    added = inner.keys() - guider.model_options["transformer_options"].keys() - _SET_FOR_A_CALL
    patches = [model_options.get("model_function_wrapper"), inner.get("patches"), inner.get("patches_replace")]
    if added or any(map(is_foreign, reachable(patches))):
        return None
    return model, x_in, timestep, [cond is None for cond in conds]


def conditions_of(guider: Any) -> list[object]:
    """The tensors and plain values of its prompts, and the pictures of their ControlNets."""
    hints = [getattr(control, "cond_hint_original", None) for control in controls_of(guider)]
    return [leaf for leaf in leaves_of([guider.conds, hints]) if isinstance(leaf, Tensor | str | int | float)]


def files_named(value: object) -> Iterator[tuple[int, int, int]]:
    """The size and times of each model or input file that a node's input may mean. A replaced file has others."""
    for name in leaves_of(value):
        if isinstance(name, str) and len(name) < _LONGEST_NAME and "." in name and name.isprintable():
            paths = [folder_paths.get_full_path(kind, name) for kind in sorted(folder_paths.folder_names_and_paths)]
            with suppress(ValueError):  # it leads out of the input folder
                paths.append(folder_paths.get_annotated_filepath(name))
            for path in filter(os.path.isfile, filter(None, [*paths, name])):
                state = os.stat(path)
                yield state.st_size, state.st_mtime_ns, state.st_ctime_ns
