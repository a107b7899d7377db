import pytest
from places import MODELS, lacks

from tools import trained


def fetched():
    """Skips a test if the trained VAE cannot be had."""
    try:
        trained.fetch(MODELS)
    except Exception as error:  # the hub's client has errors of several kinds
        lacks(f"{trained.REPOSITORY} ({error})", False)
        pytest.skip(f"{trained.REPOSITORY} cannot be downloaded")
