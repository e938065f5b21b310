"""Parses timestamps in common formats to microseconds since the Unix epoch, in UTC."""

import datetime
import re

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocessing.columns import NO_TIME
from preprocessing.parsing.value_parsers import (
    match_pattern,
    reject_values,
    replace_missing_with_null,
    to_mask,
    to_text,
)

DATE_TIME_PATTERN = (
    r"(?i)^(?P<date>.*?)(?:(?:T|,? +(?:at )?)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" *(?P<meridiem>[ap]m)? *(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
# Groups 1 and 3 are the day and the month, in either order. Group 2 is the separator.
YEAR_LAST_PATTERN = re.compile(r"(\d\d?)([-/. ])(\d\d?)\2\d\d(\d\d)?")
# YYYYMMDD or YYYYMMDDhhmmss.
COMPACT_PATTERN = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])[0-5]\d[0-5]\d)?$"
INVALID_TIME_MESSAGE = "is not a time. Write it as 2024-01-31, 2024-01-31T18:30:00Z or seconds since 1970."
MICROSECONDS_PER_DAY = 86_400_000_000


def is_timestamp_like(text: str) -> bool:
    """Return whether `text` is a date, or a Unix time in seconds or milliseconds between 2001 and 2033."""
    text = text.strip()
    if re.fullmatch(r"[\d.]+", text) and text.count(".") < 2:
        return bool(re.fullmatch(r"1\d{9}(\d{3})?(\.\d+)?", text))
    match = re.match(DATE_TIME_PATTERN, text)
    return match is not None and _parse_epoch_day(match["date"], day_first=False) is not None


class TimestampParser:
    """Parses the time column of one file, batch by batch.

    Args:
        date_order: `day_first`, `month_first`, or None to infer it from the first batch that has dates such as
            `13/02/2024`. The inferred order applies to all later batches.
    """

    def __init__(self, date_order: str | None) -> None:
        self._date_order = date_order

    def __call__(self, column: pa.Array) -> np.ndarray:
        """Return int64 microseconds since the epoch, with `NO_TIME` for missing values."""
        if not (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
            column = self._parse_text(replace_missing_with_null(to_text(column)))
        if not pa.types.is_integer(column.type):
            column = column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False)
        return column.cast(pa.int64()).fill_null(NO_TIME).to_numpy()

    def _parse_text(self, text: pa.Array) -> pa.Array:
        """Try Arrow's fast casts first, and fall back to regular expressions and dateutil."""
        if _is_full_match(text, COMPACT_PATTERN):
            text = pc.replace_substring_regex(pc.utf8_rpad(text, 14, "0"), "^(.{8})", r"\1T")
        if _is_full_match(text, r"^\d{8}T\d{6}"):
            text = pc.replace_substring_regex(text, "^(....)(..)(..)T(..)(..)", r"\1-\2-\3T\4:\5:")
        for arrow_type in (pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
            try:
                text[:16].cast(arrow_type)  # A failing cast is slow, so test a few values first.
                parsed = text.cast(arrow_type)
            except pa.ArrowInvalid:
                continue
            return _convert_unix_times(parsed) if arrow_type == pa.float64() else parsed
        if _is_full_match(text, r"^\d{9,}(,\d+)?$"):
            return _convert_unix_times(pc.replace_substring(text, ",", ".").cast(pa.float64()))
        is_number = match_pattern(text, r"^\d+(\.\d+)?$")
        if is_number.any():  # The column mixes numbers with other text. Report the minority.
            is_minority = is_number if is_number.mean() < 0.5 else ~is_number & to_mask(text.is_valid())
            reject_values(is_minority, INVALID_TIME_MESSAGE)
        return self._parse_date_times(text)

    def _parse_date_times(self, text: pa.Array) -> pa.Array:
        normalized = pc.replace_substring_regex(text.fill_null("1970-01-01"), r"\pZ", " ")
        groups = pc.extract_regex(normalized, DATE_TIME_PATTERN)
        reject_values(groups.is_null(), INVALID_TIME_MESSAGE)
        time_of_day = _parse_time_of_day(groups)
        days = self._parse_dates(groups.field("date"))
        return pa.array(days * MICROSECONDS_PER_DAY + time_of_day, mask=to_mask(text.is_null()))

    def _parse_dates(self, dates: pa.Array) -> np.ndarray:
        """Return days since the epoch. Only the distinct dates, at most a few thousand, are passed to dateutil."""
        encoded = dates.dictionary_encode()
        codes = encoded.indices.to_numpy()
        distinct_dates = encoded.dictionary.to_pylist()
        matches = map(YEAR_LAST_PATTERN.fullmatch, distinct_dates)
        year_last = {code: match for code, match in enumerate(matches) if match}
        if year_last and self._date_order is None:
            self._date_order = _infer_date_order(list(year_last.values()))
            if self._date_order is None:
                reject_values(
                    codes == min(year_last),
                    "may be day first or month first. Set the table's `date_order` to day_first or month_first.",
                )
        day_first = self._date_order == "day_first"
        month_group = 3 if day_first else 1
        days = []
        for code, date in enumerate(distinct_dates):
            day = _parse_epoch_day(date, day_first and code in year_last)
            if day is None:
                reject_values(codes == code, INVALID_TIME_MESSAGE)
            if code in year_last and int(year_last[code][month_group]) > 12:
                reject_values(codes == code, f"does not match the date order of the other rows, {self._date_order}.")
            days.append(day)
        return np.array(days, np.int64)[codes]


def _is_full_match(text: pa.Array, pattern: str) -> bool:
    """Return whether every non-null value matches `pattern`."""
    values = text.drop_null()
    return bool(match_pattern(values[:1], pattern).all() and match_pattern(values, pattern).all())


def _infer_date_order(matches: list[re.Match[str]]) -> str | None:
    """Infer the order from a number above 12, or from dots, which only day-first locales use."""
    if any(int(match[1]) > 12 or match[2] == "." for match in matches):
        return "day_first"
    if any(int(match[3]) > 12 for match in matches):
        return "month_first"
    return None


def _parse_time_of_day(groups: pa.StructArray) -> np.ndarray:
    """Return microseconds from midnight UTC of the date, given the groups of `DATE_TIME_PATTERN`."""

    def parse_group(name: str) -> np.ndarray:
        digits = pc.replace_substring(pc.utf8_lpad(groups.field(name), 1, "0"), ",", ".")
        return digits.cast(pa.float64()).to_numpy()

    hour, minute, second = map(parse_group, ("hour", "minute", "second"))
    reject_values((hour > 24) | (minute > 59) | (second > 61), INVALID_TIME_MESSAGE)
    meridiem = groups.field("meridiem")
    hour = np.where(match_pattern(meridiem, "."), hour % 12 + 12 * match_pattern(meridiem, "[pP]"), hour)
    offset_sign = np.where(match_pattern(groups.field("sign"), "-"), -1, 1)
    offset_minutes = offset_sign * (60 * parse_group("zone_hour") + parse_group("zone_minute"))
    return np.round((3600 * hour + 60 * (minute - offset_minutes) + second) * 1e6).astype(np.int64)


def _convert_unix_times(column: pa.Array) -> pa.Array:
    """Convert seconds, milliseconds, microseconds or nanoseconds to microseconds. The magnitude implies the unit."""
    values = column.to_numpy(zero_copy_only=False)
    reject_values(np.abs(values) > 9e18, INVALID_TIME_MESSAGE)
    scale = np.array([1e6, 1e3, 1, 1e-3])[np.digitize(np.abs(values), [1e11, 1e14, 1e17])]
    return pa.array(np.round(np.nan_to_num(values) * scale).astype(np.int64), mask=np.isnan(values))


def _parse_epoch_day(date: str, day_first: bool) -> int | None:
    """Return days since the epoch, or None unless `date` is a complete date without a time of day."""
    # dateutil fills missing components from a default, so parsing with two defaults reveals which are missing.
    defaults = (datetime.datetime(2000, 1, 1, 1), datetime.datetime(2004, 3, 3, 3))
    try:
        first, second = (dateutil.parser.parse(date, default=default, dayfirst=day_first) for default in defaults)
    except ValueError, OverflowError:
        return None
    if first.date() != second.date() or first.hour == second.hour:
        return None
    return (first.date() - datetime.date(1970, 1, 1)).days
