"""A profile changes only what it found better, and never a value that the user has changed since."""

import dataclasses
import warnings

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autotune import AutotuneWarning, tuned_settings
from autotune.config import errors
from autotune.profiles.identity import LoaderInfo, without_none
from autotune.profiles.resolver import resolve
from autotune.profiles.storage import Measured, write_profile

LOADER = LoaderInfo("Rows, shuffled, no. 1", 4000, 0, "DataLoader", 4)
OWN = st.fixed_dictionaries(
    {
        "num_workers": st.integers(1, 4),
        "prefetch_factor": st.integers(2, 4),
        "pin_memory": st.booleans(),
        "persistent_workers": st.booleans(),
    }
)


def applied(project, verdict, then, tuned, now):
    """What a script that has `now` runs with, and the warnings. The profile recorded `then`."""
    config = project.configure(command="python train.py", loader={})
    profile = project.profile(measured=Measured(verdict, 100.0), **tuned)
    entry = without_none(dataclasses.replace(LOADER, tuned=True, **then))
    write_profile(dataclasses.replace(profile, workload=profile.workload | {"loaders": [entry]}))
    errors.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        return now | resolve(config, dataclasses.replace(LOADER, **now)).knobs, [str(each.message) for each in warned]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(OWN, OWN, OWN)
def test_each_knob_is_the_profiles_unless_the_user_has_changed_it(project, then, tuned, now):
    knobs, warned = applied(project, "faster", then, tuned, now)
    assert knobs == {knob: tuned[knob] if now[knob] == then[knob] else now[knob] for knob in now}
    assert bool(warned) == any(len({then[knob], tuned[knob], now[knob]}) == 3 for knob in now)


@pytest.mark.parametrize("then", [{}, {"num_workers": 1}], ids=["format 1", "format 2"])
def test_a_stored_profile_that_found_nothing_pins_nothing(project, then):
    now = {"num_workers": 6, "prefetch_factor": 4}
    assert applied(project, "unchanged", then, {"num_workers": 1, "prefetch_factor": 2}, now) == (now, [])


def test_a_stored_profile_with_a_gain_gives_way_to_the_users_later_count(project):
    tuned = {"num_workers": 4, "prefetch_factor": 8}
    assert applied(project, "faster", {"num_workers": 1}, tuned, {"num_workers": 1, "prefetch_factor": 2}) == (
        tuned,
        [],
    )
    knobs, warned = applied(project, "faster", {"num_workers": 1}, tuned, {"num_workers": 6, "prefetch_factor": 2})
    assert knobs == {"num_workers": 6, "prefetch_factor": 8} and "Keeping your num_workers=6" in warned[0]


def test_a_count_that_is_changed_in_the_config_stays(project):
    project.configure(loader={"batch_size": 4, "num_workers": 1})
    project.profile(measured=Measured("unchanged", 100.0), num_workers=1)
    project.configure(loader={"batch_size": 4, "num_workers": 6})
    with pytest.warns(AutotuneWarning, match="stale"):
        assert tuned_settings().num_workers == 6
