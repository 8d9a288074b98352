"""The keys of a grid file. Every value arrives as text, a list or a mapping."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from fleetd.grid.units import parse_count, parse_dollars, parse_duration, parse_size, parse_switch

DEFAULT_CANARY = 300.0
MAX_GPUS = 16


def listed(value: object) -> object:
    if isinstance(value, list):
        return value
    return [value] if value != "" else []


def _filled(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty; give it a value or remove it")
    return text


def _name(text: str) -> str:
    if not re.fullmatch(r"[^/\\\x00-\x1f]{1,100}", text) or text.startswith((".", "-")):
        raise ValueError("must do as a folder's name: up to 100 characters, no slash, no leading . or -")
    return text


def _output(pattern: str) -> str:
    path = PurePosixPath(pattern)
    if path.is_absolute() or ".." in path.parts or "$FLEETD_OUT" in pattern or not path.parts:
        raise ValueError(f'"{pattern}" must be relative to $FLEETD_OUT, as in metrics.json')
    if any("**" in part and part != "**" for part in path.parts):
        raise ValueError(f'in "{pattern}", ** must stand alone between slashes, as in **/*.json')
    return pattern


def _canary(value: object) -> float:
    switch = parse_switch(value)
    return parse_duration(value) if switch is None else DEFAULT_CANARY * switch


def _gpu_range(value: object) -> tuple[int, int]:
    if not isinstance(value, dict):
        value = {"min": value, "max": value}
    if "max" not in value or not set(value) <= {"min", "max"}:
        raise ValueError("must be a number, or a range such as {min: 1, max: 2}")
    least, most = parse_count(value.get("min", "1")), parse_count(value["max"])
    if not least <= most <= MAX_GPUS:
        raise ValueError(f"min must not be above max, nor max above {MAX_GPUS}")
    return least, most


def _cuda(text: str) -> str:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        raise ValueError(f'"{text}" is not a CUDA version such as 12.4')
    return text if "." in text else f"{text}.0"


def _one_provider(value: object) -> object:
    if isinstance(value, list) and len(value) != 1:
        raise ValueError("a list of providers is not supported by this version of fleetd; name one")
    return value[0] if isinstance(value, list) else value


def _no_spot(value: object) -> bool:
    if parse_switch(value) is not False:
        raise ValueError("spot pods are not supported by this version of fleetd; remove the key")
    return False


Text = Annotated[str, AfterValidator(_filled)]
Texts = Annotated[list[Text], BeforeValidator(listed)]
Duration = Annotated[float, BeforeValidator(parse_duration)]
Size = Annotated[float, BeforeValidator(parse_size)]
Dollars = Annotated[float, BeforeValidator(parse_dollars)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    UNSUPPORTED: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _allow_empty(cls, value: object) -> object:
        return {} if value == "" else value


class Pods(Section):
    UNSUPPORTED = ("volume",)

    provider: Annotated[Text, BeforeValidator(_one_provider)] | None = None
    max: Annotated[int, BeforeValidator(parse_count)] | None = None
    gpu: Texts = []
    gpus: Annotated[tuple[int, int], BeforeValidator(_gpu_range)] | None = None
    min_vram: Size | None = None
    min_ram: Size | None = None
    max_price: Dollars | None = None
    min_cuda: Annotated[str, AfterValidator(_cuda)] | None = None
    image: Text | None = None
    registry: Text | None = None
    disk: Size = 50
    spot: Annotated[bool, BeforeValidator(_no_spot)] = False
    boot_timeout: Duration = 600
    setup_timeout: Duration = 1800


class Limits(Section):
    budget: Dollars | None = None
    finish_within: Duration | None = None
    lease: Duration = 600
    stall: Duration = 900


Env = Annotated[dict[str, str], BeforeValidator(lambda value: value or {})]
Retries = Annotated[int, BeforeValidator(lambda value: parse_count(value, least=0))]


class Service(Section):
    run: Text
    ready: Text | None = None


def _service(value: object) -> object:
    return {"run": value} if isinstance(value, str) else value


class Override(Section):
    when: dict[str, Any]
    pods: Pods = Pods()
    env: Env = {}
    estimate: Text | None = None
    timeout: Duration | None = None
    retries: Retries = 1


class GridFile(Section):
    UNSUPPORTED = ("cells", "verify", "metrics", "bucket")

    name: Annotated[str, AfterValidator(_name)] | None = None
    matrix: Any
    exclude: Annotated[list[dict[str, Any]], BeforeValidator(listed)] = []
    files: Texts = []
    env: Env = {}
    secrets: Texts = []
    setup: Text | None = None
    check: Text | None = None
    affinity: Texts = []
    prepare: Text | None = None
    service: Annotated[Service, BeforeValidator(_service)] | None = None
    run: Text
    outputs: Annotated[list[Annotated[Text, AfterValidator(_output)]], BeforeValidator(listed)] = []
    estimate: Text | None = None
    timeout: Duration | None = None
    retries: Retries = 1
    results: Text | None = None
    canary: Annotated[float, BeforeValidator(_canary)] | None = None  # 0 is off
    pods: Pods = Pods()
    limits: Limits = Limits()
    overrides: Annotated[list[Override], BeforeValidator(listed)] = []
