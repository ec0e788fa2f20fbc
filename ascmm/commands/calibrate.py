"""`ascmm calibrate`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

import ascmm
from ascmm.commands import options
from ascmm.db.files import publish, refuse_to_replace
from ascmm.hardware import Profile


@click.command()
@options.db
@click.option("--out", "-o", type=options.FILE, default="profile.json", help="Where to write the profile.")
@options.profile
@options.plugin
@options.as_json
def calibrate(db: Path, out: Path, profile: Profile, as_json: bool) -> None:
    """Fit the simulator to your own npu trials.

    The result is a profile, which --profile loads.
    """
    refuse_to_replace(out, options.files_beside("out"))
    result = ascmm.calibrate(db, start=profile)
    publish(out, result.profile.to_json() + "\n")
    if as_json:
        click.echo(json.dumps({**asdict(result), "path": str(out)}))
        return
    for (name, before), after in zip(asdict(profile).items(), asdict(result.profile).values(), strict=True):
        if abs(after / before - 1) > 0.05:
            click.echo(f"{name:<26} {before:>8.4g} -> {after:.4g}")
    click.echo(
        f"Median error on {result.held_out_trials} trials left out of the fit: "
        f"{result.error_before:.1%} before, {result.error_after:.1%} after.\n"
        f"Wrote {out}, fitted to {result.fitted_trials} trials."
    )
