"""The kinds of limit that providers have. Each takes the current time, real or simulated."""

import math
from collections import deque


class Limit:
    def admit(self, now, cost):
        """Return None if the request is accepted, or else the seconds until it would be."""
        raise NotImplementedError

    def release(self):
        """End an accepted request."""


class TokenBucket(Limit):
    def __init__(self, rate, capacity):
        self.rate, self.capacity = rate, capacity
        self.level, self.time = capacity, -math.inf

    def admit(self, now, cost):
        self.level = min(self.capacity, self.level + (now - self.time) * self.rate)
        self.time = now
        if self.level < cost - 1e-9:
            return (cost - self.level) / self.rate
        self.level -= cost
        return None


class FixedWindow(Limit):
    def __init__(self, quota, seconds):
        self.quota, self.seconds = quota, seconds
        self.window_index, self.used = None, 0

    def admit(self, now, cost):
        if now // self.seconds != self.window_index:
            self.window_index, self.used = now // self.seconds, 0
        if self.used + cost > self.quota:
            return self.seconds - now % self.seconds
        self.used += cost
        return None


class SlidingWindow(Limit):
    def __init__(self, quota, seconds, counts_refusals=False):
        self.quota, self.seconds, self.counts_refusals = quota, seconds, counts_refusals
        self.entries, self.used = deque(), 0

    def admit(self, now, cost):
        while self.entries and self.entries[0][0] <= now - self.seconds:
            self.used -= self.entries.popleft()[1]
        is_accepted = self.used + cost <= self.quota
        if is_accepted or self.counts_refusals:
            self.entries.append((now, cost))
            self.used += cost
        if is_accepted:
            return None
        excess = self.used + cost - self.quota
        for entry_time, entry_cost in self.entries:
            if (excess := excess - entry_cost) <= 0:
                return entry_time + self.seconds - now
        return self.seconds


class ConcurrencyCap(Limit):
    def __init__(self, capacity):
        self.free_count = capacity

    def admit(self, now, cost):
        if not self.free_count:
            return 1.0
        self.free_count -= 1
        return None

    def release(self):
        self.free_count += 1
