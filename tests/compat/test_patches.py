"""Every name that a feature has declared exists, and one that is gone costs that feature alone."""

import contextlib
import importlib
import json
import pkgutil
from importlib import metadata

import pytest
from packaging.specifiers import SpecifierSet

import pgcollection
from pgcollection.compat import patches
from pgcollection.compat.patches import MissingName, Target

DISTRIBUTIONS = {"megatron": "megatron-core", "nccl": "nccl-extensions"}


def declared():
    for module in pkgutil.walk_packages(pgcollection.__path__, "pgcollection."):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            if error.name not in ("triton", "vllm"):
                raise
    return list(patches.DECLARED)


def is_expected(target):
    project = target.paths[0].replace(":", ".").partition(".")[0]
    try:
        release = metadata.version(DISTRIBUTIONS.get(project, project))
    except metadata.PackageNotFoundError:
        return False
    return SpecifierSet(target.releases).contains(release, prereleases=True)


def test_every_declared_name_exists():
    expected = list(filter(is_expected, declared()))
    assert [f"{each.feature}: {each.paths}" for each in expected if not each.exists()] == []


def test_a_missing_name_is_refused_with_its_feature():
    gone = Target("the feature", ("json:gone", "json.gone:loads"), "")
    assert not gone.exists()
    for use in (gone.get, lambda: gone.set(1), lambda: gone.replace(1), lambda: gone.of(1)):
        with pytest.raises(MissingName, match=r"the feature needs json.gone or json.gone.loads"):
            use()


def test_a_moved_function_is_intercepted_under_every_name():
    loads = json.loads
    moved = Target("the feature", ("json:gone", "json:loads"), "")
    with moved.intercept(lambda proceed, text: proceed(text) + 1):
        assert loads("1") == 2
    assert loads("1") == 1


def test_an_attribute_of_instances_is_found_by_its_class():
    strict = Target("the feature", ("json:JSONDecoder.strict",), "")
    assert strict.exists() and strict.of(json.JSONDecoder(strict=False)) is False
    assert not Target("the feature", ("json:JSONDecoder.lenient",), "").exists()


def test_patches_wait_for_their_modules_and_last_until_the_last_block_ends(tmp_path, monkeypatch):
    (tmp_path / "lazy_package").mkdir()
    (tmp_path / "lazy_package/module.py").write_text("def answer(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(patches, "DECLARED", [])
    feature = patches.Feature("the feature")
    feature.intercepts("lazy_package.module:answer")(lambda proceed: proceed() + 1)
    feature.replaces("lazy_package.module:gone", 0)
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        first.enter_context(feature.applied())
        second.enter_context(feature.applied())
        with pytest.warns(match="the feature needs lazy_package.module.gone"):
            from lazy_package.module import answer
        first.close()
        assert answer() == 2
    assert answer() == 1
