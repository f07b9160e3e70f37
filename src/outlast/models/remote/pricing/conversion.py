"""Conversion of the data of genai-prices to a price table.

`python -m outlast.models.remote.pricing.conversion` rewrites the table that Outlast bundles.
"""

from datetime import UTC, date, datetime, time
from decimal import Decimal

import genai_prices
import msgspec
from genai_prices import types
from genai_prices.data import providers

from outlast.models.remote.pricing.storage import BUNDLED_TABLE_PATH
from outlast.models.remote.pricing.table import (
    ModelEntry,
    NameMatcher,
    Prices,
    PriceTable,
    ProviderEntry,
    Rate,
    TieredRate,
)


def build_table() -> PriceTable:
    """Return the prices of the installed genai-prices. Raise `TypeError` for an unknown rule."""
    entries = {provider.id: _convert_provider(provider) for provider in providers}
    return PriceTable(f"genai_prices-{genai_prices.__version__}", entries)


def _convert_provider(provider: types.Provider) -> ProviderEntry:
    # One model per line keeps the diffs of the bundled table readable.
    lines = b",\n".join(msgspec.json.encode(_convert_model(model)) for model in provider.models)
    return ProviderEntry(
        aliases=_convert_clause(provider.provider_match or types.ClauseOr([])),
        fallback_ids=provider.fallback_model_providers or [],
        models=msgspec.Raw(b"[\n%b\n]" % lines),
    )


def _convert_model(model: types.ModelInfo) -> ModelEntry:
    conditional_prices = (
        [types.ConditionalPrice(prices=model.prices)]
        if isinstance(model.prices, types.ModelPrice)
        else model.prices
    )
    prices = [_convert_prices(conditional) for conditional in conditional_prices]
    return ModelEntry(_convert_clause(model.match), prices or [Prices()])


def _convert_clause(clause: types.MatchLogic) -> NameMatcher:
    match clause:
        case types.ClauseEquals():
            return NameMatcher(names=(clause.equals.lower(),))
        case types.ClauseStartsWith():
            return NameMatcher(prefixes=(clause.starts_with.lower(),))
        case types.ClauseEndsWith():
            return NameMatcher(suffixes=(clause.ends_with.lower(),))
        case types.ClauseContains():
            return NameMatcher(substrings=(clause.contains.lower(),))
        case types.ClauseRegex():
            return NameMatcher(patterns=(clause.regex,))
        case types.ClauseAnd():
            return NameMatcher(conjunctions=(tuple(map(_convert_clause, clause.and_)),))
        case types.ClauseOr():
            alternatives = (msgspec.structs.astuple(_convert_clause(item)) for item in clause.or_)
            return NameMatcher(*(sum(field, ()) for field in zip(*alternatives, strict=True)))
    raise TypeError(f"unknown match clause {clause!r}")


def _convert_prices(conditional: types.ConditionalPrice) -> Prices:
    rates = conditional.prices
    prices = Prices(
        input=_convert_rate(rates.input_mtok),
        output=_convert_rate(rates.output_mtok),
        cache_read=_convert_rate(rates.cache_read_mtok),
        cache_write=_convert_rate(rates.cache_write_mtok),
        requests=_convert_rate(rates.requests_kcount),
    )
    match conditional.constraint:
        case types.StartDateConstraint(start_date):
            prices.start_date = start_date
        case types.TimeOfDateConstraint(start_time, end_time):
            prices.daily_interval = _convert_to_utc(start_time), _convert_to_utc(end_time)
        case constraint if constraint is not None:
            raise TypeError(f"unknown price constraint {constraint!r}")
    return prices


def _convert_rate(rate: Decimal | types.TieredPrices | None) -> Rate | None:
    if isinstance(rate, types.TieredPrices):
        return TieredRate(rate.base, [(tier.start, tier.price) for tier in rate.tiers])
    return rate


def _convert_to_utc(value: time) -> time:
    return datetime.combine(date.today(), value, value.tzinfo or UTC).astimezone(UTC).timetz()


if __name__ == "__main__":
    BUNDLED_TABLE_PATH.write_bytes(msgspec.json.encode(build_table()) + b"\n")
