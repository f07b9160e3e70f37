"""The `weather` tool, which uses Open-Meteo."""

import re
from typing import Literal

from msgspec import Struct

from outlast.core.errors import ToolError
from outlast.core.messages import Json
from outlast.core.text import truncate_to_line
from outlast.core.tool import tool
from outlast.tools.web.json_api import get_base_url, request_json

_CONDITIONS = {  # by WMO code
    code: description
    for description, codes in {
        "clear": [0],
        "mainly clear": [1],
        "partly cloudy": [2],
        "overcast": [3],
        "fog": [45, 48],
        "drizzle": [51, 53, 55],
        "freezing drizzle": [56, 57],
        "light rain": [61],
        "rain": [63],
        "heavy rain": [65],
        "freezing rain": [66, 67],
        "light snow": [71, 77],
        "snow": [73],
        "heavy snow": [75],
        "showers": [80, 81],
        "violent showers": [82],
        "snow showers": [85, 86],
        "thunderstorm": [95],
        "thunderstorm with hail": [96, 99],
    }.items()
    for code in codes
}
_CURRENT_FIELDS = ("weather_code", "temperature_2m", "relative_humidity_2m", "wind_speed_10m")
_DAILY_FIELDS = ("weather_code", "temperature_2m_min", "temperature_2m_max", "precipitation_sum")
_IMPERIAL_UNITS = {
    "temperature_unit": "fahrenheit",
    "wind_speed_unit": "mph",
    "precipitation_unit": "inch",
}
_COORDINATES = re.compile(r"\s*(-?\d+(?:\.\d+)?)\s*,\s*(-?\d+(?:\.\d+)?)\s*")


class _Location(Struct):
    name: str
    latitude: float
    longitude: float
    admin1: str = ""
    country: str = ""
    country_code: str = ""

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(filter(None, [self.name, self.admin1, self.country])))

    def score_region(self, region: str) -> int:
        """Return 2 if `region` is its region's name, 1 if a possible abbreviation, else 0."""
        names = [name.casefold() for name in (self.admin1, self.country, self.country_code)]
        if any(region in (name, f"the {name}", f"{name} of america") for name in names):
            return 2
        abbreviation_pattern = ".*".join(map(re.escape, region))
        return int(len(region) <= 5 and any(re.match(abbreviation_pattern, name) for name in names))


class _GeocodingResponse(Struct):
    results: list[_Location] = []


class _Forecast(Struct):
    current: Json
    current_units: dict[str, str]
    daily: Json
    daily_units: dict[str, str]


async def _geocode_place(text: str) -> _Location:
    if point := _COORDINATES.fullmatch(text):
        return _Location(text.strip(), float(point[1]), float(point[2]))
    # The service matches bare names only, so "Paris, Texas" is selected from the results for
    # "Paris".
    name, *qualifiers = (word.strip() for word in text.split(","))
    regions = [word.casefold().replace(".", "") for word in qualifiers if word]
    url = (
        get_base_url("OUTLAST_GEOCODING_URL", "https://geocoding-api.open-meteo.com") / "v1/search"
    )
    candidates = (
        await request_json("Open-Meteo", url % {"name": name, "count": 50}, _GeocodingResponse)
    ).results
    if matches := [location for location in candidates if all(map(location.score_region, regions))]:
        return max(matches, key=lambda location: sum(map(location.score_region, regions)))
    hint = (
        f"There are: {'; '.join(map(str, candidates[:5]))}."
        if candidates
        else "Try 'City, Country'."
    )
    raise ToolError(f"No place called '{truncate_to_line(text, 80)}' was found. {hint}")


def _format_amount(value: object, unit: str) -> str:
    return "unknown" if value is None else f"{value} {unit.replace('mp/h', 'mph')}"


@tool(on_crash="retry")
async def weather(place: str, days: int = 3, units: Literal["metric", "us"] = "metric") -> str:
    """Weather now and forecast, for a place such as "Paris, France"."""
    location = await _geocode_place(place)
    url = get_base_url("OUTLAST_OPEN_METEO_URL", "https://api.open-meteo.com") / "v1/forecast"
    url %= {"latitude": location.latitude, "longitude": location.longitude, "timezone": "auto"}
    url %= {"current": ",".join(_CURRENT_FIELDS), "daily": ",".join(_DAILY_FIELDS)}
    url %= {"forecast_days": min(max(days, 1), 16), **(_IMPERIAL_UNITS if units == "us" else {})}
    forecast = await request_json("Open-Meteo", url, _Forecast)
    current = forecast.current
    daily = forecast.daily
    temperature, humidity, wind = (
        _format_amount(current[key], forecast.current_units[key]) for key in _CURRENT_FIELDS[1:]
    )
    lines = [
        f"{location}, at {current['time'].replace('T', ' ')} local time: {temperature}, "
        f"{_CONDITIONS.get(current['weather_code'], 'sky unknown')}, "
        f"humidity {humidity}, wind {wind}."
    ]
    for index, date in enumerate(daily["time"]):
        low, high, precipitation = (
            _format_amount(daily[key][index], forecast.daily_units[key])
            for key in _DAILY_FIELDS[1:]
        )
        conditions = _CONDITIONS.get(daily["weather_code"][index], "sky unknown")
        lines.append(f"{date}: {conditions}, {low} to {high}, precipitation {precipitation}.")
    return "\n".join([*lines, "Source: Open-Meteo.com"])
