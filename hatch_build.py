"""Lets a wheel carry the classifier by which the ComfyUI Registry knows a pack for AMD GPUs. PyPI's list lacks it."""

from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class RegistryClassifiers(MetadataHookInterface):
    """Hatchling asks it only if some field of the project is dynamic."""

    def update(self, metadata: dict[str, Any]) -> None:
        """The Registry reads pyproject.toml as it stands, so the dynamic field is one that it does not use."""
        metadata["keywords"] = ["ComfyUI", "ROCm", "gfx1151", "Strix Halo"]

    def get_known_classifiers(self) -> list[str]:
        """Besides PyPI's."""
        return ["Environment :: GPU :: AMD ROCm"]
