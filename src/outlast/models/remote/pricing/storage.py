"""Loading of the price table that matches the installed version of genai-prices.

Importing that package takes as long as the rest of a cold start, and 20 MB. So Outlast bundles the
table of one version, and converts any other version once, into a cache file.
"""

import logging
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import msgspec

from outlast.core.messages import generate_id
from outlast.models.remote.pricing.table import PriceTable
from outlast.system.settings import get_data_directory
lazy from outlast.models.remote.pricing.conversion import build_table
lazy from outlast.system.files import write_atomically

BUNDLED_TABLE_PATH = Path(__file__).with_name("prices.json")


def load_table() -> PriceTable:
    bundled_table = _read_table(BUNDLED_TABLE_PATH)
    source = _find_installed_source()
    if source in (None, bundled_table.source):
        return bundled_table
    cache_path = get_data_directory() / "price-cache" / f"{source}.json"
    with suppress(OSError, msgspec.DecodeError):
        return _read_table(cache_path)
    try:
        table = build_table()
    except (ImportError, AttributeError, TypeError) as error:
        logging.getLogger(__name__).warning(
            "Costs use the prices of %s, because %s can't be read (%s). Upgrade Outlast.",
            bundled_table.source,
            source,
            error,
        )
        return bundled_table
    with suppress(OSError):  # The disk may be read-only.
        _write_table(cache_path, table)
    return table


def _find_installed_source() -> str | None:
    """Return `genai_prices-VERSION`. `importlib.metadata` would take longer than the table."""
    spec = find_spec("genai_prices")
    if spec is None or spec.origin is None:
        return None
    metadata_paths = Path(spec.origin).parents[1].glob("genai_prices-*.dist-info")
    return next((path.stem for path in metadata_paths), None)


def _read_table(path: Path) -> PriceTable:
    return msgspec.json.decode(path.read_bytes(), type=PriceTable)


def _write_table(path: Path, table: PriceTable) -> None:
    # The data directory is private, because it also holds the journal.
    get_data_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    with write_atomically(path, generate_id()) as file:
        file.write(msgspec.json.encode(table))
