"""Which pages of the KV cache are in use, and which are kept for a later request."""

from dataclasses import dataclass


@dataclass
class KeptCache:
    pages: list[int]
    tokens: int
    """How many of the response's tokens the pages hold, with its prompt."""
    prompt_length: int


class PagePool:
    """A page is free once all its holders have released it."""

    def __init__(self, size: int, page_tokens: int) -> None:
        self.size = size
        self._page_tokens = page_tokens
        self._holders = [0] * size
        # The free pages are a stack, so that a large pool reuses the pages that it has already touched.
        self._free = list(reversed(range(size)))
        self.kept: dict[int, KeptCache] = {}
        """The caches that wait for their responses' next requests, by the responses' keys."""

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._holders[page] += 1
        return pages

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)

    def evict_kept_page(self) -> bool:
        """Takes the last page of the cache that was kept last. Returns whether there was such a page."""
        if not self.kept:
            return False
        key, kept = self.kept.popitem()
        self.release([kept.pages.pop()])
        kept.tokens = len(kept.pages) * self._page_tokens
        if kept.tokens >= kept.prompt_length:
            self.kept[key] = kept
        else:  # Without a cache of its own, the response can share its group's prompt again.
            self.release(kept.pages)
        return True

    def forget_kept(self) -> None:
        while self.kept:
            self.release(self.kept.popitem()[1].pages)
