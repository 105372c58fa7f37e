"""Where `annc-opt build-xla` puts the extension."""

import pytest

from kpgemm.shared import xla


@pytest.fixture
def unwritable(tmp_path):
    """Root may write to a read-only folder, but nobody can make one below a file."""
    (tmp_path / "file").touch()
    return tmp_path / "file/lib/extension.so"


def test_a_folder_that_cannot_be_written_is_passed_over(tmp_path, unwritable):
    cached = tmp_path / "cache/kpgemm/extension.so"
    with xla.draft_of([unwritable, cached]) as (draft, path):
        draft.write_text("new")
        assert not cached.exists()
    assert (path, path.read_text()) == (cached, "new")
    assert list(cached.parent.iterdir()) == [cached]


def test_no_folder_can_be_written(unwritable):
    with pytest.raises(xla.BuildError, match="set KPGEMM_XLA_DIR"), xla.draft_of([unwritable]):
        pass
