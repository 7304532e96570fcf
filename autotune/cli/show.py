"""`autotune show`."""

import json
import sys
from typing import Any

from autotune.config.files import display_path
from autotune.config.train_config import Config
from autotune.profiles.machine import detect
from autotune.profiles.resolver import is_for_this_machine
from autotune.profiles.storage import Profile, all_profiles, as_document, stale_keys
from autotune.report import wording
from autotune.report.console import console, print_indented, print_table


def show(config: Config, as_json: bool) -> None:
    """Print this machine's profile with its findings, and a table of all machines' profiles."""
    profiles, broken = all_profiles(config)
    for error in broken.values():
        print(f"warning: {error}", file=sys.stderr)
    if as_json:
        documents = [profile_document(profile, config) for profile in profiles]
        print(
            json.dumps(
                {
                    "machine": vars(detect()),
                    "profiles": documents,
                    "invalid": list(map(str, broken.values())),
                },
                indent=2,
            )
        )
        return
    out, own = console(), list(filter(is_for_this_machine, profiles))
    out.print(f"This machine: {detect()}")
    if not own:
        out.print(f"It has no profile. Run: autotune search {config.display_path}")
    for profile in own:
        out.print(f"\n{display_path(profile.path)}", style="bold")
        if changed := stale_keys(profile, config):
            out.print(f"  Stale: {', '.join(changed)} changed. Run: autotune search {config.display_path}")
        document = as_document(profile)
        for section in filter(document.get, ("settings", "boost", "choices", "measured")):
            out.print(f"  {section}:")
            for name, value in document[section].items():
                unused = "  (not searched)" if section == "settings" and name not in profile.searched else ""
                out.print(f"    {name}: {wording.cell(value).removesuffix('.0')}{unused}")
    if not profiles:
        return
    # A teammate without that machine still gets to read them.
    for profile in filter(lambda each: each.findings, own or profiles):
        out.print(f"\nFindings on {profile.path.stem}:", style="bold")
        for finding in profile.findings:
            print_indented(out, finding)
    rows = [
        [
            ("* " if profile in own else "  ") + profile.path.stem,
            *wording.setting_cells(profile.settings),
            wording.rate(profile.measured.samples_per_sec),
            wording.cell(profile.measured.bottleneck),
            "stale" if stale_keys(profile, config) else wording.cell(profile.measured.verdict),
        ]
        for profile in profiles
    ]
    out.print()
    print_table(out, ("machine", *wording.SETTING_HEADINGS, "samples/s", "limit", "verdict"), rows, [0])
    for line in {wording.stand_in(profile.measured) for profile in profiles} - {None}:
        out.print(line)


def profile_document(profile: Profile, config: Config) -> dict[str, Any]:
    """Return a profile as `show --json` prints it."""
    extra = {
        "path": str(profile.path),
        "stale": stale_keys(profile, config),
        "this_machine": is_for_this_machine(profile),
    }
    return as_document(profile) | extra
