"""A job's result comes from another machine."""

import io
import tarfile

import pytest

from common.errors import TrainingError
from common.storage import unpack


def archive_with(path, *members):
    with tarfile.open(path, "w") as archive:
        for name, fields in members:
            member = tarfile.TarInfo(name)
            member.size = 0 if "type" in fields else 2
            for field, value in fields.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(b"hi"))
    return path


def test_the_wanted_files_come_out_and_a_private_one_stays_so(tmp_path):
    again = {"type": tarfile.LNKTYPE, "linkname": "run/open"}
    members = [("run/open", {}), ("run/rows/own", {"mode": 0o600}), ("run/again", again), ("other", {})]
    unpack(archive_with(tmp_path / "result.tar", *members), tmp_path / "out", ("run/",))
    files = {path.name: path for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert {name: path.read_text() for name, path in files.items()} == dict.fromkeys(("open", "own", "again"), "hi")
    assert files["own"].stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("member", [("../beside", {}), ("link", {"type": tarfile.SYMTYPE, "linkname": ".."})])
def test_nothing_leads_out_of_the_folder(member, tmp_path):
    with pytest.raises(TrainingError, match="no plain file inside"):
        unpack(archive_with(tmp_path / "result.tar", member, ("link/beside", {})), tmp_path / "out")
    assert not (tmp_path / "beside").exists()
