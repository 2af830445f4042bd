"""Record schemas as Pydantic writes them, with values as it writes those.

python scripts/reference/grammar_pydantic.py > text/grammar/testdata/pydantic.json
"""

import datetime as dt
import enum
import ipaddress
import json
import uuid
from typing import Annotated, Any, Literal

from pydantic import UUID4, BaseModel, ConfigDict, Field, HttpUrl


class Colour(enum.Enum):
    RED = "red"
    REDDISH = "reddish"
    CAFE = "café 😀"


class Address(BaseModel):
    """Where someone lives."""

    model_config = ConfigDict(extra="forbid")
    city: str = Field(min_length=2, max_length=12)
    code: str = Field(pattern=r"^\d{5}(-\d{4})?$", examples=["12345"])


class Person(BaseModel):
    name: str
    age: int = Field(ge=0, lt=150)
    score: float = Field(gt=-1.5, le=1)
    colour: Colour = Colour.RED
    home: Address | None = None
    tags: list[str] = Field(default=[], min_length=1, max_length=3)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    barks: bool
    kind: Literal["dog", "puppy"]


class Owner(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    either: int | float | str | None


class Tree(BaseModel):
    value: float
    children: list["Tree"] = []


class Event(BaseModel):
    day: dt.date
    at: dt.datetime
    time: dt.time
    lasts: dt.timedelta
    id: uuid.UUID
    token: UUID4
    host: ipaddress.IPv4Address
    link: HttpUrl


class Bag(BaseModel):
    model_config = ConfigDict(extra="allow")
    pair: tuple[int, str]
    counts: dict[str, int] = Field(min_length=1, max_length=2)
    anything: Any
    level: Literal[1, 2, "max"] | None


def main() -> None:
    token = uuid.UUID("0f8fad5b-d9cb-469f-a165-70867728950e")
    home = Address(city="Zürich", code="12345-6789")
    values = [
        Person(name='A "b" \\ 你好\n', age=149, score=-1.25, colour=Colour.CAFE, home=home, tags=["", "😀"]),
        Owner(pets=[Dog(barks=True, kind="puppy"), Cat()], either=-2.5e-30),
        Tree(value=0.1, children=[Tree(value=-0.0, children=[Tree(value=1e22)]), Tree(value=3)]),
        Event(
            day=dt.date(2000, 2, 29),
            at=dt.datetime(2024, 12, 31, 23, 59, 59, 5, dt.UTC),
            time=dt.time(8, 30, tzinfo=dt.timezone(dt.timedelta(hours=-7))),
            lasts=dt.timedelta(days=3, minutes=5, seconds=1),
            id=token,
            token=token,
            host=ipaddress.IPv4Address("192.0.2.255"),
            link=HttpUrl("https://example.org/a%20b?q=1#top"),
        ),
        Bag.model_validate({"pair": (1, "a"), "counts": {"a": 1}, "anything": [{"b": None}], "level": 2, "pairs": 0}),
    ]
    cases = {
        type(value).__name__: {
            "schema": value.model_json_schema(),
            "values": [value.model_dump_json(), json.dumps(value.model_dump(mode="json"), indent=2)],
        }
        for value in values
    }
    print("{\n" + ",\n".join(f'"{name}": {json.dumps(case)}' for name, case in cases.items()) + "\n}")


if __name__ == "__main__":
    main()
