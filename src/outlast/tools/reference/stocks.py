"""Prices from Yahoo Finance, through yfinance."""

import asyncio
import math
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from yarl import URL

from outlast.core.errors import ToolError
from outlast.core.text import truncate_to_line
from outlast.core.tool import tool
from outlast.net.upstream_proxy import select_upstream_proxy
from outlast.system.extras import require_extra

_CURRENCY_BY_SUBUNIT = {"GBp": "GBP", "GBX": "GBP", "ZAc": "ZAR", "ILA": "ILS", "USX": "USD"}


@cache
def _get_executor(_pid: int) -> ThreadPoolExecutor:
    """Return the single-thread executor of this process.

    yfinance keeps one connection per thread, so all calls share a thread. A forked process needs
    its own.
    """
    return ThreadPoolExecutor(1, "outlast-yfinance")


@contextmanager
def _override_config(yfinance: Any, proxy: URL | None) -> Iterator[None]:
    """Use `proxy` unless one is set, and raise errors: an outage is not a wrong ticker."""
    debug = yfinance.config.debug
    network = yfinance.config.network
    original = debug.hide_exceptions, network.proxy
    debug.hide_exceptions = False
    network.proxy = network.proxy or str(proxy or "")  # "" stops libcurl from choosing a proxy
    try:
        yield
    finally:
        debug.hide_exceptions, network.proxy = original


def _fetch_quote(symbol: str) -> str:
    with require_extra("finance"):
        import yfinance
        from yfinance.exceptions import YFRateLimitError, YFTickerMissingError

    proxy = select_upstream_proxy(URL("https://query2.finance.yahoo.com"))
    try:
        with _override_config(yfinance, proxy):
            ticker = yfinance.Ticker(symbol)
            ticker.history(period="1mo", auto_adjust=False)  # `info` lacks the price of funds
            metadata = ticker.get_history_metadata()
            price = metadata.get("regularMarketPrice")
    except YFTickerMissingError:
        price = None
    except YFRateLimitError:
        raise ToolError("Yahoo Finance failed: too many requests. Try again later.") from None
    except Exception as error:
        # The errors of yfinance's HTTP clients have no common base class.
        raise ToolError(f"Yahoo Finance failed to answer ({type(error).__name__}).") from None
    if price is None or math.isnan(price):
        raise ToolError(
            f"Yahoo Finance has no price for {symbol}. Give its ticker symbol, with the exchange "
            "outside the US: AAPL, BRK-B, VOD.L, BTC-USD."
        )
    currency = metadata.get("currency") or "in an unknown currency"
    amount = f"{_format_price(price)} {currency}"
    if currency in _CURRENCY_BY_SUBUNIT:
        amount += f" ({_format_price(price / 100)} {_CURRENCY_BY_SUBUNIT[currency]})"
    name = truncate_to_line(metadata.get("longName") or metadata.get("shortName") or "", 80)
    market_time = metadata.get("regularMarketTime")
    as_of = f", as of {market_time:%Y-%m-%d %H:%M %Z}" if hasattr(market_time, "strftime") else ""
    label = f"{symbol} ({name})" if name else symbol
    return f"{label}: {amount}{as_of}"


def _format_price(price: float) -> str:
    """Format `price` with at least two decimals. Yahoo's floats have about seven valid digits."""
    decimals = max(2, 5 - math.floor(math.log10(abs(price) or 1)))
    return re.sub(r"(\.\d\d\d*?)0+$", r"\1", f"{price:.{decimals}f}")


@tool(on_crash="retry", timeout=120)
async def stock_price(ticker: str) -> str:
    """Latest price for a ticker symbol, such as AAPL."""
    symbol = ticker.strip().removeprefix("$").upper()
    if not re.fullmatch(r"\^?[A-Z\d][A-Z\d.=&-]{0,24}", symbol):  # it becomes part of a URL
        raise ToolError(
            f"'{truncate_to_line(ticker, 40)}' is no ticker symbol. Give one like AAPL."
        )
    return await asyncio.wrap_future(_get_executor(os.getpid()).submit(_fetch_quote, symbol))
