"""The options that take a date."""

from datetime import datetime

import click

from afterword._text.dates import DATE_FORMS, parse_date


def _date(context: click.Context, option: click.Parameter, value: str | None) -> datetime | None:
    date = parse_date(value) if value else None
    if value and not date:
        raise click.BadParameter(f"write it year first, or as a time ago: {DATE_FORMS}.")
    return date


since_option = click.option(
    "--since", metavar="DATE", callback=_date, help="Only from then on: 2026-03-01, 3d, 2w, yesterday."
)
until_option = click.option("--until", metavar="DATE", callback=_date, help="Only before then.")
