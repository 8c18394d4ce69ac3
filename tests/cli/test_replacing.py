"""How a file takes the place of an earlier one."""

import pytest

import replaymesh as rm


def test_a_private_archive_stays_private(tmp_path):
    (path := tmp_path / "archive").touch(0o600)
    rm.Buffer(capacity=1).save(path)
    assert path.stat().st_size and path.stat().st_mode & 0o777 == 0o600


def test_a_path_that_looks_like_a_folder_is_said_to_be_a_file(tmp_path):
    with pytest.warns(rm.DataWarning, match="ends with /, and is written as the file"):
        rm.Buffer(capacity=1).save(f"{tmp_path}/backups/")
    assert (tmp_path / "backups").is_file()
