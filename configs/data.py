"""Settings under `data`: the input tables, the interpretation of their rows, and the split."""

import codecs
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import pydantic

from configs.settings import Settings

Paths = Annotated[
    tuple[str, ...],
    pydantic.BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
    pydantic.Field(min_length=1),
]
Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
# None reads the column that has the field's name, if the file has one. False disables the field.
OptionalColumn = Literal[False] | str | None


class RequestedColumn(NamedTuple):
    """The name of the column that a field is read from, and whether the file must have it."""

    name: str
    is_required: bool


class Table(Settings):
    """The location and format of a table. Subclasses add one setting per field, whose value is a column name."""

    required_fields: ClassVar[tuple[str, ...]]
    optional_fields: ClassVar[tuple[str, ...]] = ()

    path: Paths
    """A file, a glob pattern or a list of them, relative to `data.root`."""
    format: Literal["text", "jsonl", "parquet", "mind"] | None = None
    """Unset: inferred from the file name. `mind` reads the behaviors and news files of MIND."""
    columns: tuple[str, ...] | None = None
    """Column names of a text file that has no header."""
    separator: Annotated[str, pydantic.Field(min_length=1)] | None = None
    """Cell separator of a text file. Unset: detected from the header."""
    quoted: bool | None = None
    """Whether a double quote starts a quoted cell. Unset: detected from the file."""
    encoding: str = "utf-8"
    """Text encoding, as a Python codec name."""
    decimal: Literal[".", ","] | None = None
    """Decimal mark. Required only for ambiguous numbers such as `1,234`."""
    date_order: Literal["day_first", "month_first"] | None = None
    """`day_first` or `month_first`. Required only for ambiguous dates such as `01/02/2024`."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | list) else value

    @pydantic.field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "".encode(name)  # Some codecs, such as base64, are not text encodings.
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"unknown encoding '{name}'. Try utf-8, utf-16 or cp1252.") from None

    @pydantic.field_validator("separator")
    @classmethod
    def _validate_separator(cls, separator: str | None) -> str | None:
        if separator and set(separator) & set('"\r\n\0'):
            raise ValueError("a quote, a line break or a NUL byte cannot separate cells. Leave `separator` unset.")
        return "\t" if separator == r"\t" else separator

    def get_requested_columns(self) -> dict[str, RequestedColumn]:
        """Return the column to read for each enabled field."""
        columns = {field: RequestedColumn(getattr(self, field), True) for field in self.required_fields}
        for field in self.optional_fields:
            column = getattr(self, field)
            if column is not False:
                columns[field] = RequestedColumn(column or field, column is not None)
        return columns


class Interactions(Table):
    """User-item interactions."""

    required_fields = ("user", "item")
    optional_fields = ("rating", "weight", "label", "time", "text", "votes")

    user: str = "user"
    item: str = "item"
    rating: OptionalColumn = None
    label: OptionalColumn = None
    """1 or 0. A row labeled 0 is not a positive."""
    time: OptionalColumn = None
    text: OptionalColumn = None
    """Review text."""
    votes: OptionalColumn = None
    """Number of helpful votes for the review. If it is a list, its first element is used."""
    weight: Literal[False] | str = False
    """An interaction count, such as plays or visits. It is read only when set, and is log-scaled."""


class Follows(Table):
    """The directed follow graph."""

    required_fields = ("follower", "followee")
    optional_fields = ("time",)

    follower: str = "follower"
    followee: str = "followee"
    time: OptionalColumn = None
    mutual: bool = False
    """Treat each row as a friendship, which is an edge in both directions."""


class Leaders(Table):
    """The opinion leaders. Without this table, they are the most-followed accounts."""

    required_fields = ("user",)

    user: str = "user"


class Tags(Table):
    """Item tags, and optionally the users who assigned them."""

    required_fields = ("item", "tag")
    optional_fields = ("user", "time")

    item: str = "item"
    tag: str = "tag"
    user: OptionalColumn = None
    time: OptionalColumn = None


class Items(Table):
    """The item catalog."""

    required_fields = ("item",)
    optional_fields = ("title", "category", "text", "image", "entities")

    item: str = "item"
    title: OptionalColumn = None
    category: OptionalColumn = None
    text: OptionalColumn = None
    """A description, plot or abstract."""
    image: OptionalColumn = None
    """Path of an image file, relative to `data.root`."""
    entities: OptionalColumn = None
    """Entities mentioned in the title, as `id:words;id:words` or a list of `id:words`."""
    attributes: tuple[str, ...] = ()
    """Columns that become (item, column, value) triples. A list yields one triple per value."""
    list_separator: Annotated[str, pydantic.Field(min_length=1)] | None = None
    """Splits an attribute or a category such as `Drama|War` into several values."""

    def get_requested_columns(self) -> dict[str, RequestedColumn]:
        attributes = {f"attributes.{column}": RequestedColumn(column, True) for column in self.attributes}
        return super().get_requested_columns() | attributes


class Triples(Table):
    """A knowledge graph."""

    required_fields = ("head", "relation", "tail")

    head: str = "head"
    relation: str = "relation"
    tail: str = "tail"


class ItemEntities(Table):
    """The mapping from items to entities of the knowledge graph."""

    required_fields = ("item", "entity")

    item: str = "item"
    entity: str = "entity"


class ItemLinks(Table):
    """Links between related items, such as citations."""

    required_fields = ("source", "target")

    source: str = "source"
    target: str = "target"


class Split(Settings):
    """How rows are assigned to the training, validation and test splits."""

    kind: Literal["time", "random", "given", "items"] | None = None
    """Unset: `given` if `test` is set, else `time` if rows have times, else `random`. `items` splits by item."""
    validation: Paths | None = None
    """Validation files of a `given` split, in the format of the interactions."""
    test: Paths | None = None
    """Test files of a `given` split."""
    validation_share: Fraction = 0.1
    """Fraction held out for validation."""
    test_share: Fraction = 0.1
    """Fraction held out for testing."""
    seed: pydantic.NonNegativeInt = 0

    @pydantic.model_validator(mode="after")
    def _validate_split(self) -> Self:
        if (self.kind == "given" or self.validation) and not self.test:
            raise ValueError("a given split needs the path of its `test` file.")
        if self.test and self.kind not in ("given", None):
            raise ValueError(f"`test` names the file of a given split, but `kind` is '{self.kind}'. Remove one.")
        if self.validation_share + self.test_share >= 1:
            raise ValueError("`validation_share` and `test_share` must sum to less than 1. Lower them.")
        return self


class DataConfig(Settings):
    """The input tables and how they are split."""

    root: str = "."
    """Base directory of table paths. It is relative to the config file or, in an override, to the working directory."""
    dataset: str | None = None
    """Dataset directory. Unset: inside the job directory. Without `interactions`, it is used without rebuilding."""
    interactions: Interactions | None = None
    follows: Follows | None = None
    leaders: Leaders | None = None
    tags: Tags | None = None
    items: Items | None = None
    triples: Triples | None = None
    item_entities: ItemEntities | None = None
    item_links: ItemLinks | None = None
    split: Split = Split()
    min_rating: float | Literal["auto"] | None = "auto"
    """Lower ratings are neither positives nor targets. `auto`: the midpoint of the scale. `null`: no threshold."""
    repeats: bool = False
    """Items can be consumed again: later repeats are targets, and seen items are not excluded from recommendations."""

    @pydantic.model_validator(mode="after")
    def _validate_tables(self) -> Self:
        if self.interactions is None and (self.dataset is None or self.get_tables()):
            raise ValueError("`interactions` is required, as in `interactions: {path: clicks.csv}`.")
        if self.item_entities and not self.triples:
            raise ValueError("`item_entities` links items to a knowledge graph. Add `triples` too.")
        if self.leaders and not self.follows:
            raise ValueError("`leaders` influence users through the follow graph. Add `follows` too.")
        return self

    def get_tables(self) -> dict[str, Table]:
        """Return the configured tables, keyed by name."""
        return {name: table for name, table in self if isinstance(table, Table)}
