"""Fields that several wire formats spell alike."""

from warmline.dialects.shapes import as_object
from warmline.errors import InvalidRequest
from warmline.jsonio import Json, dumps
from warmline.v1.common_pb2 import TTL_1H, TTL_5M, TTL_UNSPECIFIED, Ttl

MARKER_FIELDS = ("cache_control", "prompt_cache_breakpoint")

_LONGEST_MODEL = 512


def model_in(fields: Json) -> str:
    """A server with one model needs no name."""
    if not isinstance(model := fields.get("model") or "", str) or len(model) > _LONGEST_MODEL:
        raise InvalidRequest(f"model: a string of at most {_LONGEST_MODEL} characters is required")
    return model


def objects_in(fields: Json, name: str, *, required: bool = False) -> list[Json]:
    value = fields.get(name) if required else fields.get(name) or []
    if not isinstance(value, list) or not set(map(type, value)) <= {dict}:
        raise InvalidRequest(f"{name}: a list of objects is required")
    return value


def without_marker(part: Json) -> Json:
    return {name: value for name, value in part.items() if name not in MARKER_FIELDS}


def marker_of(part: Json) -> Ttl.ValueType:
    if not (marker := part.get("cache_control") or part.get("prompt_cache_breakpoint")):
        return TTL_UNSPECIFIED
    return TTL_1H if as_object(marker).get("ttl") == "1h" else TTL_5M


def forces_a_tool(choice: object) -> bool:
    return bool(choice) and (as_object(choice).get("type") or choice) not in ("auto", "none")


def asks_for_thinking(fields: Json) -> bool:
    match fields.get("thinking") or fields.get("reasoning") or fields.get("reasoning_effort"):
        case None | "none" | {"type": "disabled"} | {"enabled": False} | {"effort": "none"}:
            return False
    return True


def name_of(tool: Json) -> str:
    name = tool.get("name") or as_object(tool.get("function") or tool.get("custom")).get("name")
    return name if type(name) is str else dumps(tool).decode()
