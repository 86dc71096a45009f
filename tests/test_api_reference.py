"""The generated reference pages are complete and up to date."""

import runpy

from launching import ROOT

from samestep.config.schema import KEYS


def test_the_manual_lists_the_keys_as_they_are_declared():
    page = runpy.run_path(ROOT / "scripts/list_keys.py")["page"]()
    assert page == (ROOT / "docs/reference/keys.md").read_text(), "make format"
    assert all(key.accepts(key.default) or key.default is None for key in KEYS.values())
