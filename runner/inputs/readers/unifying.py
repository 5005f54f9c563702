"""The type that holds a column whose files give it different ones, with no value changed."""

import pyarrow as pa

_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def common_type(kinds: list[pa.DataType]) -> pa.DataType:
    """Raises an Arrow error if there is none."""
    given = [kind for kind in kinds if not pa.types.is_null(kind)] or kinds
    if all(kind == given[0] for kind in given):
        return given[0]
    if not all(map(pa.types.is_dictionary, given)):
        given = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in given]
    for plain, large, view in (_TEXTS, _BYTES):
        if all(kind in (plain, large, view) for kind in given):
            return large if large in given else plain
    if needs_text(given):
        return pa.string()
    if all(map(pa.types.is_struct, given)):
        fields = [field for kind in given for field in kind]
        names = dict.fromkeys(field.name for field in fields)
        return pa.struct({name: common_type([each.type for each in fields if each.name == name]) for name in names})
    if all(pa.types.is_list(kind) or pa.types.is_large_list(kind) for kind in given):
        item = given[0].value_field.with_type(common_type([kind.value_type for kind in given])).with_nullable(True)
        return pa.large_list(item) if any(map(pa.types.is_large_list, given)) else pa.list_(item)
    return pa.unify_schemas([pa.schema({"it": kind}) for kind in given], promote_options="permissive").types[0]


def needs_text(kinds: list[pa.DataType]) -> bool:
    """A float would round the decimals, and a decimal the floats."""
    return any(map(pa.types.is_decimal, kinds)) and any(map(pa.types.is_floating, kinds))
