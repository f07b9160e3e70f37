"""Wikipedia, Open-Meteo and Yahoo, mocked by local servers that reproduce their responses."""

import asyncio
import re
import time

import pytest
from aiohttp import web

from outlast.core.errors import ToolError
from outlast.tools.reference.stocks import stock_price
from outlast.tools.reference.weather import weather
from outlast.tools.reference.wikipedia import wikipedia
from tests.support.fake_website import create_response_handler
from tests.support.fake_website import serve as serve


def build_article(title, index):
    url = f"https://de.wikipedia.org/wiki/{title}"
    return {
        "pageid": 9 - index,
        "title": title,
        "index": index,
        "fullurl": url,
        "extract": "Wort " * 999,
    }


async def test_wikipedia(serve, monkeypatch):
    response = {"query": {"pages": [build_article("Seeotter", 2), build_article("Otter", 1)]}}
    site = await serve({"/de/w/api.php": response}, opened=False)
    monkeypatch.setenv("OUTLAST_WIKIPEDIA_URL", site.url + "/{language}")
    monkeypatch.setenv("OUTLAST_CONTACT", "me@example.com")
    text = await wikipedia("Otter & Co", language="de-AT")
    assert "1. Otter\nhttps://de.wikipedia.org/wiki/Otter\nWort Wort" in text
    assert "2. Seeotter" in text
    assert len(text) < 2000
    assert site.requests[0].query["gsrsearch"] == "Otter & Co"
    assert re.match(r"OutlastBot/\S+ \(me@example.com\) ", site.requests[0].headers["User-Agent"])
    site.pages["/en/w/api.php"] = {"batchcomplete": True}
    assert (await wikipedia("xqzzy")).startswith("No results")
    site.pages["/en/w/api.php"] = {"error": {"code": "busy", "info": "Search is too busy."}}
    with pytest.raises(ToolError, match="too busy"):
        await wikipedia("otter")
    for language in ("evil.example/", "German"):
        with pytest.raises(ToolError, match="no language code"):
            await wikipedia("otter", language)


PLACES = [
    {
        "name": "Paris",
        "latitude": n,
        "longitude": 2.5,
        "admin1": region,
        "country": country,
        "country_code": code,
    }
    for n, (region, country, code) in enumerate(
        [
            ("Île-de-France", "France", "FR"),
            ("Tennessee", "United States", "US"),
            ("Texas", "United States", "US"),
        ]
    )
]
FORECAST = {
    "current_units": {
        "temperature_2m": "°C",
        "relative_humidity_2m": "%",
        "wind_speed_10m": "km/h",
    },
    "current": {
        "time": "2027-01-02T15:00",
        "weather_code": 61,
        "temperature_2m": -0.5,
        "relative_humidity_2m": 80,
        "wind_speed_10m": 12.0,
    },
    "daily_units": {
        "temperature_2m_min": "°C",
        "temperature_2m_max": "°C",
        "precipitation_sum": "mm",
    },
    "daily": {
        "time": ["2027-01-02", "2027-01-03"],
        "weather_code": [3, None],
        "temperature_2m_min": [-2.0, None],
        "temperature_2m_max": [4.1, 5.0],
        "precipitation_sum": [0.0, 1.2],
    },
}


@pytest.fixture
async def open_meteo(serve, monkeypatch):
    def search_places(request):
        return {"results": PLACES} if request.query["name"] == "Paris" else {"generationtime_ms": 1}

    site = await serve({"/v1/search": search_places, "/v1/forecast": FORECAST}, opened=False)
    monkeypatch.setenv("OUTLAST_GEOCODING_URL", site.url)
    monkeypatch.setenv("OUTLAST_OPEN_METEO_URL", site.url)
    return site


async def test_weather(open_meteo):
    assert (await weather("Paris")).splitlines()[:3] == [
        "Paris, Île-de-France, France, at 2027-01-02 15:00 local time: "
        "-0.5 °C, light rain, humidity 80 %, wind 12.0 km/h.",
        "2027-01-02: overcast, -2.0 °C to 4.1 °C, precipitation 0.0 mm.",
        "2027-01-03: sky unknown, unknown to 5.0 °C, precipitation 1.2 mm.",
    ]
    await weather("Paris", days=99, units="us")
    query = open_meteo.requests[-1].query
    assert (query["forecast_days"], query["temperature_unit"]) == ("16", "fahrenheit")


@pytest.mark.parametrize(
    ("place", "latitude"),
    [
        ("Paris, FR", 0),
        ("Paris, USA", 1),
        ("Paris, TX", 2),
        ("Paris, Texas, U.S.", 2),
        ("-3.5, 7", -3.5),
    ],
)
async def test_region_qualifier_selects_the_location(open_meteo, place, latitude):
    await weather(place)
    assert float(open_meteo.requests[-1].query["latitude"]) == latitude


async def test_weather_failures(open_meteo):
    with pytest.raises(ToolError, match="No place called 'Atlantis'"):
        await weather("Atlantis")
    with pytest.raises(ToolError, match="There are: Paris, Île-de-France, France; "):
        await weather("Paris, Japan")
    limit_error = {"error": True, "reason": "Daily API request limit exceeded."}
    open_meteo.pages["/v1/forecast"] = lambda request: web.json_response(limit_error, status=429)
    with pytest.raises(ToolError, match="limit exceeded"):
        await weather("Paris")


def build_chart(price, currency):
    now = int(time.time())
    period = {"timezone": "UTC", "start": now - 60, "end": now + 60, "gmtoffset": 0}
    meta = {
        "currency": currency,
        "longName": "Otter Inc.",
        "instrumentType": "EQUITY",
        "exchangeTimezoneName": "UTC",
        "regularMarketTime": 1798761600,
        "regularMarketPrice": price,
        "priceHint": 2,
        "currentTradingPeriod": dict.fromkeys(("pre", "regular", "post"), period),
        "validRanges": ["1d", "5d", "1y"],
    }
    quote = {name: [price] for name in ("open", "high", "low", "close")} | {"volume": [1]}
    result = {"meta": meta, "timestamp": [now], "indicators": {"quote": [quote]}}
    return {"chart": {"result": [result], "error": None}}


async def test_stock_price(serve, monkeypatch, tmp_path):
    """The real yfinance, with every request of its session sent to a local server."""
    import yfinance
    from curl_cffi.requests import Session

    missing = {"chart": {"result": None, "error": {"code": "Not Found", "description": "No data"}}}
    site = await serve(
        {
            "/v1/test/getcrumb": create_response_handler(text="crumb"),
            "/v7/finance/quote": {"quoteResponse": {"result": [], "error": None}},
            "/v8/finance/chart/OTR": build_chart(243.36000061035156, "USD"),
            "/v8/finance/chart/OTR.L": build_chart(7150.0, "GBp"),
            "/v8/finance/chart/OTR-USD": build_chart(0.00001234, "USD"),
            "/v8/finance/chart/NONE": lambda request: web.json_response(missing, status=404),
            "/v8/finance/chart/BUSY": create_response_handler(429),
            "/v8/finance/chart/DOWN": create_response_handler(503, text="<html>Down"),
        }
    )
    send = Session.request

    def send_locally(self, method, url, **options):
        return send(self, method, re.sub(r"^https?://[^/]+", site.url, url), **options)

    monkeypatch.setattr(Session, "request", send_locally)
    yfinance.set_tz_cache_location(str(tmp_path))
    assert await stock_price(" $otr") == "OTR (Otter Inc.): 243.36 USD, as of 2027-01-01 00:00 UTC"
    assert "7150.00 GBp (71.50 GBP)" in await stock_price("OTR.L")
    assert "0.00001234 USD" in await stock_price("OTR-USD")
    await asyncio.gather(*map(stock_price, ["OTR"] * 4))
    assert len(site.connections) == 1
    for ticker, message in {
        "NONE": "has no price for NONE",
        "BUSY": "too many requests",
        "DOWN": "failed to answer",
        "../x": "no ticker symbol",
    }.items():
        with pytest.raises(ToolError, match=message):
            await stock_price(ticker)
    assert yfinance.config.debug.hide_exceptions

    proxy = await serve({"/v8/finance/chart/OTR": build_chart(5.0, "USD")})
    monkeypatch.setenv("ALL_PROXY", proxy.url)
    assert "5.00 USD" in await stock_price("OTR")
    monkeypatch.setenv("NO_PROXY", "*.yahoo.com")
    assert "243.36 USD" in await stock_price("OTR")
