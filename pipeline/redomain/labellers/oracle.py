"""The hidden attribute itself, as an upper reference for the labellers that must infer it."""

from redomain.engine.groups import resolve_group_columns
from redomain.errors import RedomainError
from redomain.labellers.division import Division, Sources

READS_METADATA = True


def divide(sources: Sources) -> Division:
    """Return the values of the metadata columns in the setting `group_by`, or of `attribute`."""
    metadata = sources.load_metadata()
    available = [name for name in metadata if metadata[name].notna().any()]
    if not (columns := resolve_group_columns(sources.settings.group_by, available)[1:]):
        raise RedomainError(
            "The labeller oracle needs a manifest column `attribute`, or the setting group_by."
        )
    return Division(metadata.groupby(columns, dropna=False).ngroup().to_numpy())
