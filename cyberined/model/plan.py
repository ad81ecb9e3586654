"""A task, split into chunks."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Self

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints, model_validator
from pydantic.alias_generators import to_camel

from cyberined.errors import UsageError
from cyberined.model.base import FrozenModel
from cyberined.model.globs import Glob
from cyberined.model.parsing import parse_json, parse_toml, validate
from cyberined.model.schemas import TEXT, Schema, list_of, strict_object
from cyberined.text import one_line

MAX_CHUNKS = 1000
MAX_PLAN_BYTES = 8 * 2**20

ChunkId = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=100),
    AfterValidator(one_line),
]


class CamelCase(FrozenModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class Chunk(CamelCase):
    id: ChunkId
    title: Annotated[str, AfterValidator(one_line)] = ""
    prompt: str = ""
    owns_files: Annotated[tuple[Glob, ...], Field(min_length=1)]
    depends_on: tuple[ChunkId, ...] = ()

    @model_validator(mode="after")
    def _says_what_to_do(self) -> Self:
        if not (self.title or self.prompt.strip()):
            raise ValueError(f"chunk '{self.id}' has neither a prompt nor a title")
        return self

    @property
    def heading(self) -> str:
        return self.title or self.id


class Plan(CamelCase):
    shared_contract: str = ""
    chunks: Annotated[tuple[Chunk, ...], Field(min_length=1, max_length=MAX_CHUNKS)]

    @model_validator(mode="after")
    def _can_be_carried_out(self) -> Self:
        ids = Counter(chunk.id for chunk in self.chunks)
        for chunk in self.chunks:
            if ids[chunk.id] > 1:
                raise ValueError(f"two chunks have the id '{chunk.id}'")
            if unknown := next((other for other in chunk.depends_on if other not in ids), None):
                raise ValueError(f"chunk '{chunk.id}' depends on '{unknown}', which is no chunk")
        try:
            TopologicalSorter({chunk.id: chunk.depends_on for chunk in self.chunks}).prepare()
        except CycleError as error:
            raise ValueError(f"the chunks form a cycle: {' -> '.join(error.args[1])}") from None
        return self

    @classmethod
    def whole(cls, title: str) -> Self:
        """Make the plan that splits nothing."""
        chunk = Chunk(id="all", title=title, prompt="Do the whole task.", owns_files=("**",))
        return cls(chunks=(chunk,))


def parse_plan(text: str, source: str) -> Plan:
    is_json = source.lower().endswith(".json") or text.lstrip().startswith("{")
    data = parse_json(text, source) if is_json else parse_toml(text, source)
    chunks = data.get("chunks") if isinstance(data, dict) else None
    if isinstance(chunks, list) and len(chunks) > MAX_CHUNKS:
        raise UsageError(
            f"{source} has {len(chunks):,} chunks; the limit is {MAX_CHUNKS:,}",
            hint="Give each chunk more files, or split the work into several runs.",
        )
    if isinstance(data, dict):
        data = {key: value for key, value in data.items() if key not in NOTE_ONLY_KEYS}
    return validate(Plan, data, source, toml="" if is_json else text)


NOTE_ONLY_KEYS = frozenset(
    {"format", "run", "planner", "fallback", "lanes", "mode", "target", "check", "fleet"}
)
"""The keys that a plan note or a dry run adds. They are ignored if that is given as a plan."""


def plan_schema(max_chunks: int) -> Schema:
    texts = list_of(TEXT)
    chunk = strict_object(id=TEXT, title=TEXT, prompt=TEXT, ownsFiles=texts, dependsOn=texts)
    return strict_object(sharedContract=TEXT, chunks=list_of(chunk) | {"maxItems": max_chunks})
