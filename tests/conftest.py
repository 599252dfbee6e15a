import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real recordings, which are other people's and stay outside the repository."""
    folder = os.environ.get("POWERSIG_TEST_DATA")
    if folder:
        assert Path(folder).is_dir(), f"POWERSIG_TEST_DATA names {folder}, which is not a folder"
        return Path(folder).resolve()
    if os.environ.get("CI"):
        pytest.fail("POWERSIG_TEST_DATA must be set in CI")
    pytest.skip("set POWERSIG_TEST_DATA to the folder of real recordings")
