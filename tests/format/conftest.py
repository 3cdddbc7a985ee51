import shutil
from pathlib import Path

import independent_reader
import pytest


@pytest.fixture(scope="session", autouse=True)
def schema_tables(tmp_path_factory):
    independent_reader.generate_tables(tmp_path_factory.mktemp("schema"))


@pytest.fixture
def sample(tmp_path):
    """A copy of the stored version 1 run."""
    return shutil.copytree(Path(__file__).with_name("version1"), tmp_path / "version1")
