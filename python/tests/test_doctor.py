import pytest

import telpher


def test_failed_checks_have_remedies(tmp_path):
    found = telpher.doctor(ram=1 << 50, dir=[tmp_path / "a b"], device="host", direct_io=True, s3=None)
    checks = {check.name: check for check in found}
    assert checks["kernel"] == telpher.Check("kernel", True, checks["kernel"].detail)
    assert not checks["memory"].ok
    assert "smaller --ram" in checks["memory"].remedy
    assert f"mount {tmp_path / 'a b'}" in checks
    assert "bucket" not in checks


def test_a_wrong_argument_is_named():
    with pytest.raises(telpher.InvalidError, match="--shared-dirs"):
        telpher.doctor(shared_dirs="/mnt/kv")
