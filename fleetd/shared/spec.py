"""What a run is asked to do, once the grid, the flags and the config are merged."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from fleetd.shared.keys import KEY_VARIABLES


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class ProviderSettings(Frozen):
    name: str
    kind: Literal["local", "ssh", "runpod"]
    api_url: str | None = None
    hosts: tuple[str, ...] = ()
    identity_file: str | None = None
    known_hosts: str | None = None

    @property
    def key_variable(self) -> str | None:
        return KEY_VARIABLES.get(self.kind)

    @property
    def paid(self) -> bool:
        return self.key_variable is not None


class Needs(Frozen):
    """What a pod must have. Sizes are in GB, and `min_vram` and `max_price` are per pod."""

    gpu: tuple[str, ...] = ()
    min_gpus: int | None = None  # None: one card, or none on a machine that has no cards
    max_gpus: int | None = None
    min_vram: float | None = None
    min_ram: float | None = None
    max_price: float | None = None
    min_cuda: str | None = None
    image: str | None = None
    registry: str | None = None
    disk: float = 50
    visible_gpus: str | None = None  # the submitter's CUDA_VISIBLE_DEVICES, for local pods

    @property
    def counts(self) -> range:
        least = self.min_gpus or 1
        return range(least, (self.max_gpus or least) + 1)

    @property
    def wants_gpu(self) -> bool:
        return bool(self.gpu or self.min_vram or self.min_cuda or self.min_gpus)


class Recipe(Frozen):
    """All that decides a cell's result, apart from its values. A cell's id hashes this."""

    run: str
    setup: str | None = None
    check: str | None = None
    env: dict[str, str] = {}
    image: str | None = None
    files: dict[str, str] = {}  # path to SHA-256


class RunSpec(Frozen):
    """Durations are in seconds, money in dollars."""

    name: str
    results: str
    recipe: Recipe
    provider: ProviderSettings
    needs: Needs = Needs()
    max_pods: int
    budget: float | None = None
    outputs: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    retries: int = 1
    timeout: float | None = None
    canary: float | None = None
    boot_timeout: float = 600
    setup_timeout: float = 1800
    lease: float = 600
    stall: float = 900
    git_commit: str | None = None
    drill: bool = False  # for `doctor --live`: after its first result, the pod is made to stop itself


class Credentials(Frozen):
    """What a run takes from the submitting shell. It is kept out of the database and the log."""

    key: str | None = Field(default=None, repr=False)
    secrets: dict[str, str] = Field(default={}, repr=False)
    environ: dict[str, str] = Field(default={}, repr=False)  # only for local pods
    ssh_agent: str | None = None

    @property
    def hidden(self) -> list[str]:
        """The strings to mask in whatever comes back from a pod."""
        return [value for value in (self.key, *self.secrets.values()) if value]


Metrics = dict[str, str | int | float | bool | None]


class Result(Frozen):
    """A verified result. `folder` is relative to the results folder."""

    folder: str
    seconds: float
    cost: float
    attempts: int
    metrics: Metrics


class CellSpec(Frozen):
    id: str
    params: dict[str, str]
    estimate: float | None = None
    result: Result | None = None  # from an earlier run


class Submission(Frozen):
    spec: RunSpec
    cells: list[CellSpec]
    credentials: Credentials
    digest: str  # equal for two submissions of the same grid
    planned_at: float  # when the results folder was read
    bundle: str  # path of the archive of `files`
