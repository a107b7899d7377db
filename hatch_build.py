"""Lets a wheel carry the classifier by which the ComfyUI Registry knows a pack for AMD GPUs. PyPI's list lacks it."""

from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class RegistryClassifiers(MetadataHookInterface):
    """Hatchling asks it only if some field of the project is dynamic."""

    def update(self, metadata: dict[str, Any]) -> None:
        """The dynamic field is one that no source archive records, so that it stays dynamic in a build from one."""
        metadata["gui-scripts"] = {}

    def get_known_classifiers(self) -> list[str]:
        """Besides PyPI's."""
        return ["Environment :: GPU :: AMD ROCm"]
