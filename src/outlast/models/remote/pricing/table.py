"""The price table: which prices apply to a model name, and the cost of a request at them."""

import re
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal

import msgspec

from outlast.core.messages import Usage

_COMPACT_DATE_PATTERN = r"(?<=-)20\d{6}(?=[-:]|$)"


class NameMatcher(msgspec.Struct, omit_defaults=True):
    """Matches a lowercase name that meets any of its conditions."""

    names: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()
    suffixes: tuple[str, ...] = ()
    substrings: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    conjunctions: tuple[tuple[NameMatcher, ...], ...] = ()

    def matches(self, name: str) -> bool:
        return (
            name in self.names
            or name.startswith(self.prefixes)
            or name.endswith(self.suffixes)
            or any(substring in name for substring in self.substrings)
            or any(re.search(pattern, name) for pattern in self.patterns)
            or any(all(term.matches(name) for term in terms) for terms in self.conjunctions)
        )


class TieredRate(msgspec.Struct):
    base: Decimal
    tiers: list[tuple[int, Decimal]]
    """Ascending (threshold, rate) pairs. Above that many input tokens, all tokens have the rate."""


type Rate = Decimal | TieredRate


class Prices(msgspec.Struct, omit_defaults=True):
    """Dollars per million tokens and per thousand requests, and when they apply, in UTC."""

    input: Rate | None = None
    output: Rate | None = None
    cache_read: Rate | None = None
    cache_write: Rate | None = None
    requests: Rate | None = None
    start_date: date | None = None
    daily_interval: tuple[time, time] | None = None

    def is_active(self, now: datetime) -> bool:
        if self.daily_interval:
            start, end = self.daily_interval
            if end < start:  # The interval includes midnight.
                return not end <= now.timetz() < start
            return start <= now.timetz() < end
        return self.start_date is None or self.start_date <= now.date()

    def compute_cost(self, usage: Usage) -> float | None:
        """Return the cost in dollars, or None if the counts are inconsistent or have no price."""
        # `usage.input_tokens` includes the cache tokens, which may have rates of their own.
        read_tokens = 0 if self.cache_read is None else usage.cached_tokens
        write_tokens = 0 if self.cache_write is None else usage.cache_write_tokens
        cost = Decimal()
        for rate, count, unit_size in (
            (self.input, usage.input_tokens - read_tokens - write_tokens, 1_000_000),
            (self.output, usage.output_tokens, 1_000_000),
            (self.cache_read, read_tokens, 1_000_000),
            (self.cache_write, write_tokens, 1_000_000),
            (self.requests, 1, 1_000),
        ):
            if count < 0:
                return None
            if rate is not None:
                cost += _select_tier(rate, usage.input_tokens) * count / unit_size
        return float(cost) or None


def _select_tier(rate: Rate, input_tokens: int) -> Decimal:
    if isinstance(rate, Decimal):
        return rate
    exceeded_rates = [tier_rate for threshold, tier_rate in rate.tiers if input_tokens > threshold]
    return exceeded_rates[-1] if exceeded_rates else rate.base


class ModelEntry(msgspec.Struct, array_like=True):
    matcher: NameMatcher
    prices: list[Prices]

    def select_prices(self, now: datetime) -> Prices:
        """Return the last prices that are active at `now`, in UTC, or else the first."""
        active_prices = (prices for prices in reversed(self.prices) if prices.is_active(now))
        return next(active_prices, self.prices[0])


class ProviderEntry(msgspec.Struct):
    aliases: NameMatcher
    fallback_ids: list[str]
    """The providers whose prices apply to a model that `models` lacks."""
    models: msgspec.Raw
    """A `list[ModelEntry]`, decoded on demand because a process uses few providers."""


class PriceTable(msgspec.Struct):
    source: str
    """The name and version of the package that the prices are from."""
    providers: dict[str, ProviderEntry]

    def find_model(self, provider_id: str, name: str) -> ModelEntry | None:
        """Return the first entry that matches `name`, at the provider or else at its fallbacks."""
        provider = self._find_provider(provider_id.lower().strip())
        if provider is None:
            return None
        fallbacks = [self.providers[id] for id in provider.fallback_ids if id in self.providers]
        for spelling in dict.fromkeys((name.lower(), _hyphenate_dates(name.lower()))):
            for candidate in (provider, *fallbacks):
                for model in msgspec.json.decode(candidate.models, type=list[ModelEntry]):
                    if model.matcher.matches(spelling):
                        return model
        return None

    def _find_provider(self, provider_id: str) -> ProviderEntry | None:
        aliased = (entry for entry in self.providers.values() if entry.aliases.matches(provider_id))
        return self.providers.get(provider_id) or next(aliased, None)


def _hyphenate_dates(name: str) -> str:
    """Rewrite `gpt-5.2-20251211`, as gateways spell it, to `gpt-5.2-2025-12-11`."""
    for digits in re.findall(_COMPACT_DATE_PATTERN, name):
        with suppress(ValueError):
            name = name.replace(digits, date.fromisoformat(digits).isoformat())
    return name
