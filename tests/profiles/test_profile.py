import dataclasses
import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune import ProfileError, Settings, tuned_settings
from autotune.profiles.machine import Machine
from autotune.profiles.storage import Measured, Profile, read_profile, write_profile

COUNTS = st.none() | st.integers(1, 999)
SETTINGS = st.builds(Settings, st.integers(0, 512), COUNTS, COUNTS, st.booleans(), st.booleans(), COUNTS, COUNTS)


@given(SETTINGS, st.floats(1e-6, 1e9), st.sampled_from(["no", "1e3", "010", "Xeon: é #1"]))
def test_a_profile_reads_back_as_written(tmp_path_factory, settings, rate, cpu):
    measured, workload = Measured("faster", rate, speedup_interval=(1.0, 2.5)), {"hash_version": 1, "hashes": {}}
    path = tmp_path_factory.getbasetemp() / "p.yaml"
    profile = Profile(path, settings, ("num_workers",), measured, Machine(cpu, 1.5, None, 2), workload, {})
    write_profile(profile)
    assert read_profile(path) == profile


def test_a_profile_edited_and_renamed_by_a_person_works(project):
    project.configure()
    path = project.profile(num_workers=2).path
    edited = path.read_text().replace("num_workers: 2", "num_workers: '5'  # more").replace("\n", "\r\n")
    path.with_name("our-cluster.yaml").write_bytes(edited.encode("utf-8-sig"))
    path.unlink()
    assert tuned_settings(strict=True).num_workers == 5


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("settings:", "<<<<<<< HEAD\nsettings:", "merge conflict"),
        ("format: 3", "format: 4", "newer"),
        ("num_workers: 2", "num_workers: lots", "settings.num_workers"),
        ("num_workers: 2", "num_wrokers: 2", "Did you mean"),
        ("machine:", "machine: [", "not valid YAML"),
        ("num_workers: 2", "num_workers: !!python/object/apply:os.mkdir [ran]", "not valid YAML"),
    ],
)
def test_a_bad_profile_names_the_file_and_the_cause(project, old, new, cause):
    project.configure()
    path = project.profile(num_workers=2).path
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ProfileError, match=f"{path.name}.*{cause}"):
        tuned_settings()
    assert not (project.folder / "ran").exists()


def test_a_full_disk_leaves_the_old_profile(project, monkeypatch):
    project.configure()
    old = project.profile(num_workers=2)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ProfileError, match="No space left"):
        project.profile(num_workers=9)
    assert project.profiles() == [old.path]
    assert read_profile(old.path) == old


def test_a_reader_never_sees_half_of_two_writers(project):
    project.configure()
    first = project.profile(num_workers=2)
    versions = [first, dataclasses.replace(first, settings=Settings(300))]
    writers = [threading.Thread(target=lambda p=p: [write_profile(p) for _ in range(30)]) for p in versions]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert read_profile(first.path) in versions
    assert project.profiles() == [first.path]
