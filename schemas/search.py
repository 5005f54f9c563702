"""The settings of the steps `nearest` and `dedupe`."""

from typing import Annotated

from pydantic import Field

from rowmill.schemas.fields import Count, Fraction, Name, Names, Section


class Nearest(Section):
    """Finds the rows of a corpus whose vectors have the highest cosine with each query's."""

    queries: Name
    """The earlier step that has the queries, or `input`."""
    corpus: Name
    """The earlier step that is searched, or `input`."""
    k: Count = 10
    """How many rows each query gets."""
    query_column: Name | None = None
    """The queries' column of vectors. By default their embedding."""
    corpus_column: Name | None = None
    """The corpus's column of vectors. By default its embedding."""
    query_error_column: Names = ()
    """The columns whose errors mark a query as failed. By default those of the steps that it came through."""
    corpus_error_column: Names = ()
    """The columns whose errors leave a row out of the corpus. By default those of the steps that it came through."""
    mixed_models: bool = False
    """Allow vectors of two models, as of a question encoder and a passage encoder that were trained together."""


class Dedupe(Section):
    """Drops each row that is similar to an earlier row which was kept."""

    column: Name | None = None
    """A column of texts or of vectors. By default `text`, or else the only column of texts."""
    threshold: Annotated[Fraction, Field(ge=0.05)] = 0.8
    """The least similarity of a dropped row: for texts the Jaccard similarity of their n-grams, else the cosine."""
    ngram: Annotated[Count, Field(le=64)] = 3
    """Texts only: the number of words in an n-gram."""
    mixed_models: bool = False
    """Vectors only: allow a column that unites those of two models."""
