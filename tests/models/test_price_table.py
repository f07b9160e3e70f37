"""The price table gives the costs that genai-prices gives, without importing it."""

from datetime import UTC, datetime, time, timedelta

import genai_prices
import msgspec
import pytest
from genai_prices.data import providers

from outlast import Usage
from outlast.models.remote.pricing import conversion, storage
from outlast.models.remote.pricing.table import ModelEntry, Prices

NOW = datetime(2027, 1, 10, 12, tzinfo=UTC)
SMALL_USAGE = Usage(input_tokens=1234, output_tokens=567, cached_tokens=89, cache_write_tokens=10)


@pytest.fixture(scope="module")
def table():
    return storage.load_table()


def compute_expected_cost(model, provider, usage, now):
    tokens = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        price = model.calc_price(tokens, provider, genai_request_timestamp=now)
    except ValueError:
        return None
    return float(price.total_price) or None


def iterate_boundaries(entry):
    """Yield a usage and a time on each side of every date, hour and tier of `entry`."""
    yield SMALL_USAGE, NOW
    for prices in entry.prices:
        starts = [datetime.combine(NOW, hour) for hour in prices.daily_interval or ()]
        if prices.start_date:
            starts.append(datetime.combine(prices.start_date, time(), UTC))
        for start in starts:
            yield SMALL_USAGE, start
            yield SMALL_USAGE, start - timedelta(seconds=1)
        for threshold, _ in getattr(prices.input, "tiers", ()):
            for count in (threshold, threshold + 1):
                yield msgspec.structs.replace(SMALL_USAGE, input_tokens=count), max([NOW, *starts])


def test_every_model_has_the_cost_of_genai_prices(table):
    for provider in providers:
        entries = msgspec.json.decode(table.providers[provider.id].models, type=list[ModelEntry])
        for model, entry in zip(provider.models, entries, strict=True):
            for usage, now in iterate_boundaries(entry):
                expected = compute_expected_cost(model, provider, usage, now)
                assert entry.select_prices(now).compute_cost(usage) == expected, (model.id, now)


@pytest.mark.parametrize(
    "provider_id", ["openai", "anthropic", "google", "azure", "huggingface_Cohere", "huggingface_"]
)
def test_a_name_selects_the_model_that_genai_prices_selects(table, provider_id):
    snapshot = genai_prices.data_snapshot.get_snapshot()
    vendors = [p for p in providers if p.id in (provider_id, "anthropic", "cohere")]
    names = [model.id for vendor in vendors for model in vendor.models]
    names += [f"{name.upper()}-x" for name in names[::5]]
    for name in [*names, "gpt-4.1-mini-20250414", "gpt-4.1-mini-20251399", "grok-4", ""]:
        try:
            _, model = snapshot.find_provider_model(name, None, provider_id, None)
            expected = conversion._convert_model(model)
        except LookupError:
            expected = None
        assert table.find_model(provider_id, name) == expected, name


def test_more_cached_tokens_than_input_tokens_have_no_cost(table):
    prices = table.find_model("openai", "gpt-4.1-mini").select_prices(NOW)
    assert prices.compute_cost(Usage(input_tokens=5, output_tokens=9, cached_tokens=6)) is None


def test_a_daily_interval_may_include_midnight():
    prices = Prices(daily_interval=(time(22, tzinfo=UTC), time(2, tzinfo=UTC)))
    assert [h for h in range(24) if prices.is_active(NOW.replace(hour=h))] == [0, 1, 22, 23]


@pytest.fixture
def outdated_bundle(monkeypatch, tmp_path):
    path = tmp_path / "prices.json"
    path.write_text('{"source": "genai_prices-0.0.1", "providers": {}}')
    monkeypatch.setattr(storage, "BUNDLED_TABLE_PATH", path)


def test_another_version_is_converted_once(outdated_bundle, monkeypatch, table):
    assert storage.load_table() == table
    (cache_path,) = (storage.get_data_directory() / "price-cache").iterdir()
    cache_path.write_text('{"source": "trunc')
    assert storage.load_table() == table
    monkeypatch.setattr(storage, "build_table", lambda: pytest.fail("converted again"))
    assert storage.load_table() == table


def test_an_unwritable_cache_does_not_lose_the_prices(outdated_bundle, table):
    (storage.get_data_directory() / "price-cache").touch()
    assert storage.load_table() == table


def test_an_unknown_rule_leaves_the_bundled_prices(outdated_bundle, monkeypatch, caplog):
    monkeypatch.setattr(providers[0].models[0], "match", object())
    assert storage.load_table().source == "genai_prices-0.0.1"
    assert "unknown match clause" in caplog.text
