"""One line of what `doctor` and `init` report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    status: Literal["ok", "note", "problem"]
    subject: str
    detail: str
    remedy: str | None = None

    def in_words(self) -> str:
        line = f"{self.status:<8}{self.subject}: {self.detail}"
        remedy = self.remedy and self.remedy.replace("\n", f"\n{'':<10}")
        return f"{line}\n{'':<8}→ {remedy}" if remedy else line
