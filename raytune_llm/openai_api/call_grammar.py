"""The grammar of tool calls whose arguments fit their schemas, in a template's own layout.

llguidance compiles a schema only to JSON. Where a template writes anything else, such as a text
without quotes or a key between tags, that level of the schema is compiled here. What is JSON again
further down, such as a number, goes back to llguidance.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any
from urllib.parse import unquote

from raytune_llm.data.chat.call_format import CALL_ID, CallLayout, PairLayout
from raytune_llm.errors import UserError
from raytune_llm.openai_api.lark import ANY_TEXT, Lark, literal, regex, text_without

Schema = dict[str, Any]

_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"
_COMMA = "/, ?/"
_MAX_BRANCHES = 4096
_TYPES: dict[str, Any] = {"string": str, "boolean": bool, "null": type(None), "object": dict}
_TYPES |= {"array": list, "integer": int, "number": (int, float)}
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}

# The keywords that restrict a value. llguidance has refused any other that does.
_UNHANDLED = {"patternProperties", "minProperties", "maxProperties", "prefixItems"}
_UNHANDLED |= {"additionalItems", "unevaluatedProperties", "unevaluatedItems"}
_KEYWORDS = _UNHANDLED | {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_KEYWORDS |= {"properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
_KEYWORDS |= {"pattern", "format", "minLength", "maxLength", "multipleOf", "minimum", "maximum"}
_KEYWORDS |= {"exclusiveMinimum", "exclusiveMaximum"}

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"[a-zA-Z\d]+([.-][a-zA-Z\d]+)*"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": r"[a-z][a-z\d+.-]*:([\w.~:/?@!$&()*+,;=-]|%[\da-fA-F]{2})+(#[\w.~/-]*)?",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}


def calls_rule(
    lark: Lark, layout: CallLayout, schemas: Mapping[str, Schema], is_parallel: bool
) -> str:
    """One call of any of these tools, or several."""
    later = lark.reserve() if is_parallel and layout.joint else ""
    end = layout.joint.rfind(layout.NAME) + len(layout.NAME) if layout.NAME in layout.joint else 0
    closing, opening = layout.joint[:end], layout.joint[end:]
    firsts, others = [], []
    for name, schema in schemas.items():
        ends = [_with_name(lark, layout.tail, name)]
        ends += [f"{_with_name(lark, closing, name)} {later}"] if later else []
        rest = lark.rule(f"{_Arguments(lark, layout, name, schema).rule()} {lark.either(ends)}")
        heads = (layout.head, *layout.other_heads)
        firsts += [f"{_with_name(lark, head, name)} {rest}" for head in heads]
        others.append(f"{_with_name(lark, opening, name)} {rest}")
    if later:
        lark.define(later, " | ".join(others))
    return lark.either(firsts)


def _with_name(lark: Lark, marker: str, name: str) -> str:
    """A call that starts as JSON is divided as JSON is, or the lexer could take no JSON answer."""
    parts = marker.split(CALL_ID)
    parts = [re.sub(f"{CallLayout.NAME}|{CallLayout.NEXT}", lambda _: name, each) for each in parts]
    pieces = r'("[^"]*"|[,:] ?)' if marker.startswith("{") else "(?!)"
    return " /[A-Za-z0-9]{9}/ ".join(
        " ".join(map(lark.marker, re.split(pieces, part))) for part in parts
    )


class _Arguments:
    def __init__(self, lark: Lark, layout: CallLayout, name: str, root: Schema) -> None:
        self._lark, self._layout, self._name = lark, layout, name
        self._root = _sorted(root) if layout.sorts_keys else root
        self._values: dict[str, str] = {}  # by schema, which may refer to itself
        self._branch_count = 0

    def rule(self) -> str:
        pairs, quote = self._layout.pairs, self._layout.raw_quote
        objects = [each for each in self._branches(self._root) if each.get("type") == "object"]
        if not objects:
            raise UserError(f"The `parameters` of `{self._name}` must describe an object.")
        objects = list(map(_closed, objects))
        if pairs:
            return self._lark.either(self._pairs(each, pairs) for each in objects)
        if quote or self._layout.writes_repr:
            return self._lark.either(map(self._braces, objects))
        return self._json({"anyOf": objects})

    def _refusal(self, what: str) -> UserError:
        return UserError(
            f"The schema of `{self._name}` has {what}, which cannot be enforced in this model's "
            "tool calls. Leave it out."
        )

    def _json(self, schema: Schema) -> str:
        """A part of the root as JSON. Its references go on pointing into the root."""
        if '"$ref"' not in json.dumps(schema):
            return self._lark.json(schema)
        root = {key: value for key, value in self._root.items() if key != "$id"}
        text = json.dumps(schema | {"$defs": {"root": root}})
        return self._lark.json(json.loads(re.sub(r'("\$ref": "#)(?=[/"])', r"\1/$defs/root", text)))

    def _branches(self, given: Any) -> Iterator[Schema]:
        """Alternatives that each have one `type`, or one `const`, and no reference or union."""
        self._branch_count += 1
        if self._branch_count > _MAX_BRANCHES:
            raise self._refusal("too many parts")
        if given is False:
            return
        schema = {} if given is True else {k: v for k, v in given.items() if k in _KEYWORDS}
        if parts := [*schema.pop("allOf", ()), *self._referred(schema.pop("$ref", None))]:
            yield from self._branches(reduce(self._merged, parts, schema))
        elif union := next((key for key in ("anyOf", "oneOf") if key in schema), None):
            for choice in schema.pop(union):  # llguidance took a `oneOf` only if it is disjoint
                yield from self._branches(self._merged(schema, choice))
        else:
            types = schema.pop("type", list(_TYPES))
            types = [types] if isinstance(types, str) else types
            if key := next((key for key in ("const", "enum") if key in schema), None):
                values = [schema.pop(key)] if key == "const" else schema.pop(key)
                if schema:
                    raise self._refusal(f"`{min(schema)}` beside `{key}`")
                yield from ({"const": each} for each in values if _has_type(each, types))
                return
            for type in types:
                constants = [{"const": each} for each in _CONSTANTS.get(type, ())]
                yield from constants or [schema | {"type": type}]

    def _referred(self, reference: str | None) -> list[Any]:
        if reference is None:
            return []
        start, *path = unquote(reference).split("/")
        if start != "#":
            raise self._refusal("a `$ref` that does not start with `#/`")
        found: Any = self._root
        for key in (each.replace("~1", "/").replace("~0", "~") for each in path):
            found = found[int(key) if isinstance(found, list) else key]
        return [found]

    def _merged(self, schema: Any, other: Any) -> Any:
        if other is True or schema is False or other is False:
            return schema if other is True else False
        other = {key: value for key, value in other.items() if key in _KEYWORDS}
        if both := [key for key in schema.keys() & other.keys() if schema[key] != other[key]]:
            raise self._refusal(f"`{min(both)}` twice for one value")
        for one, another in ((schema, other), (other, schema)):
            if "additionalProperties" in one and "properties" in another.keys() - one.keys():
                raise self._refusal("`additionalProperties` apart from its `properties`")
        return schema | other

    def _members(
        self, schema: Schema, member: Callable[[str, Any], str], first: str, separator: str
    ) -> str:
        """The listed keys in their order, and then any others. `member` takes a key's terminal."""
        lark, listed = self._lark, schema.get("properties", {})
        self._require_handled(schema)
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        listed = listed | {key: others for key in required if key not in listed}
        unlisted = " ".join([_FREE_KEY, *(f"& ~{literal(key)}" for key in listed)])
        at_start = after_one = ""
        if others is not False and (extra := member(unlisted, others)):
            after_one = lark.rule(f"({separator} {extra})*")
            at_start = lark.optional(f"{first} {extra} {after_one}")
        for key, value in reversed(listed.items()):
            if not (own := member(literal(key), value)):
                continue
            rest = lark.rule(f"{own} {after_one}")
            is_optional = key not in required
            at_start = lark.either([f"{first} {rest}", *[at_start] * is_optional])
            after_one = lark.either([f"{separator} {rest}", *[after_one] * is_optional])
        return at_start

    def _require_handled(self, schema: Schema) -> None:
        if unhandled := _UNHANDLED & schema.keys():
            raise self._refusal(f"`{min(unhandled)}`")

    def _pairs(self, schema: Schema, pairs: PairLayout) -> str:
        lark = self._lark

        def member(key: str, value: Any) -> str:
            choices = [self._pair_value(each, pairs) for each in self._branches(value)]
            return f"{lark.terminal(key)} {lark.either(choices)}" if choices else ""

        some = self._members(schema, member, *map(lark.marker, (pairs.first, pairs.separator)))
        may_be_empty = pairs.instead.isspace() and not schema.get("required")
        return lark.either([some, literal(pairs.instead)]) if may_be_empty else some

    def _pair_value(self, schema: Schema, pairs: PairLayout) -> str:
        lark, constant = self._lark, schema.get("const")
        is_text = schema.get("type") == "string" or isinstance(constant, str)
        if is_text and not pairs.has_escapes:
            return f"{lark.marker(pairs.before_text)} {self._raw_text(schema, pairs.after_text)}"
        forms = [self._json(schema)]
        if "const" in schema:
            forms = [self._constant(constant)]
        elif is_text and pairs.after_text == "'":
            forms.append(self._single_quoted(schema))
        elif self._layout.writes_repr and schema.get("type") in ("object", "array"):
            forms.append(self._one_value(schema))
        before, after = map(lark.marker, (pairs.before_literal, pairs.after_literal))
        return f"{before} {lark.either(forms)} {after}"

    def _constant(self, value: Any) -> str:
        """In JSON or in Python: the templates differ on `true` and `True`, and both are read."""
        return self._lark.either(map(literal, (json.dumps(value, ensure_ascii=False), repr(value))))

    def _single_quoted(self, schema: Schema) -> str:
        """A pattern is for the text and not for its escapes, so with one there are none."""
        body = r"/([^'\\\n]|\\['\\nrt])" + _lengths(schema) + "/"
        if "pattern" in schema or "format" in schema:
            body = " & ".join([r"/[^'\\\n]*/", *self._text_limits(schema)])
        return self._lark.terminal(f'"\'" ({body}) "\'"')

    def _raw_text(self, schema: Schema, end: str) -> str:
        """A text without escapes, and its `end`. A plain quote ends it only before punctuation."""
        text = text_without(end, r"\s*[,)]" * (len(end.strip()) == 1))
        if "const" in schema:
            return self._lark.until(literal(schema["const"]), end)
        return self._lark.until(" & ".join([text, *self._text_limits(schema)]), end)

    def _text_limits(self, schema: Schema) -> list[str]:
        limits = []
        if "minLength" in schema or "maxLength" in schema:
            limits.append(f"/(?s:.){_lengths(schema)}/")
        if pattern := schema.get("pattern"):  # it may match anywhere, unless it has anchors
            before = ANY_TEXT * (not re.search(r"(?<![\[\\])\^", pattern))
            after = ANY_TEXT * (not re.search(r"(?<!\\)\$", pattern))
            limits.append(f"({before} {regex(pattern)} {after})")
        if format := schema.get("format"):
            if format not in _FORMATS:
                raise self._refusal(f"the format `{format}`")
            limits.append(regex(_FORMATS[format]))
        return limits

    def _braces(self, schema: Schema) -> str:
        """An object as Python writes one, or with bare keys and texts between `raw_quote`s."""
        mark = literal("'") * self._layout.writes_repr

        def member(key: str, value: Any) -> str:
            rule = self._value(value)
            return rule and f"{self._lark.terminal(f'{mark} ({key}) {mark}')} /: ?/ {rule}"

        return f'"{{" {self._members(schema, member, "", _COMMA)} "}}"'

    def _value(self, schema: Any) -> str:
        """Inside `_braces`. "" if nothing fits."""
        if (key := json.dumps(schema)) not in self._values:
            branches = list(self._branches(schema))
            self._values[key] = name = self._lark.reserve() if branches else ""
            if branches:
                self._lark.define(name, " | ".join(map(self._one_value, branches)))
        return self._values[key]

    def _one_value(self, schema: Schema) -> str:
        quote, type, constant = self._layout.raw_quote, schema.get("type"), schema.get("const")
        if quote and (type == "string" or isinstance(constant, str)):
            return f"{self._lark.marker(quote)} {self._raw_text(schema, quote)}"
        if type == "object":
            return self._braces(schema)
        if type == "string":
            return f"{self._json(schema)} | {self._single_quoted(schema)}"
        if type != "array":
            return self._constant(constant) if "const" in schema else self._json(schema)
        self._require_handled(schema)
        if isinstance(schema.get("items"), list):
            raise self._refusal("a list as `items`")
        item, least = self._value(schema.get("items", True)), schema.get("minItems", 0)
        if not item or (most := schema.get("maxItems")) == 0:
            return '"[" "]"'
        more = f"{{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        items = item + f" ({_COMMA} {item}){more}" * (most != 1)
        return f'"[" {items if least else self._lark.optional(items)} "]"'


def _lengths(schema: Schema) -> str:
    return f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"


def _has_type(value: Any, types: list[str]) -> bool:
    if isinstance(value, bool):
        return "boolean" in types
    return any(isinstance(value, _TYPES[type]) for type in types)


def _closed(schema: Schema) -> Schema:
    """A function takes no arguments but those that it lists, unless it says so."""
    is_listed = "properties" in schema and schema["properties"].keys() >= {
        *schema.get("required", ())
    }
    is_closed = is_listed and not _UNHANDLED & schema.keys()
    return {"additionalProperties": False} | schema if is_closed else schema


def _sorted(value: Any) -> Any:
    """Keys are written in the order of the schema, which must be the one that the model learnt."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value, key=str.lower)}
    return list(map(_sorted, value)) if isinstance(value, list) else value
