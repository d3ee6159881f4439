"""The settings of `heddle-serve`."""

from dataclasses import dataclass, field
from typing import ClassVar

from heddle.data.placement import DeviceSettings
from heddle.runtime.errors import HeddleError
from heddle.runtime.options import Group, setting
from heddle.settings import NewData, OwnLayer, accepted, accepting

TOKEN_VARIABLE = "HEDDLE_SERVE_TOKEN"


@dataclass
class Limits(Group):
    prefix: ClassVar[str] = "limits."
    body_bytes: int = setting(1 << 20, "The largest request body; 413 beyond.", least=1)
    ids: int = setting(10_000, "The most ids, pairs or examples to predict; 413 beyond.", least=1)
    explained: int = setting(100, "The most ids or pairs to explain; 413 beyond.", least=1)
    targets: int = setting(100_000, "The most that ids times top_k may be; 413 beyond.", least=1)
    scored: int = setting(
        10**6, "The most that ids times candidates, or excluded ids, may be; 413 beyond.", least=1
    )
    waiting: int = setting(128, "The most requests that wait their turn; 503 beyond.", least=0)
    request_seconds: int = setting(20, "The time for a request to arrive whole.", least=1)
    stop_seconds: int = setting(60, "The time for finishing requests after SIGTERM.", least=1)


@dataclass
class ServeSettings(Group):
    run_dir: str | None = setting(None, "The folder of a training run.")
    data: NewData = field(default_factory=NewData)
    model: OwnLayer = field(default_factory=OwnLayer)
    devices: DeviceSettings = field(default_factory=DeviceSettings)
    accept: list[str] = accepting()
    host: str = setting("127.0.0.1", f"Any address but loopback needs a token in {TOKEN_VARIABLE}.")
    port: int = setting(8000, "0 takes a free one.", least=0, most=65_535)
    limits: Limits = field(default_factory=Limits)

    def check(self) -> None:
        accepted(self.accept)
        if not self.run_dir:
            raise HeddleError("Name the trained run with run_dir=FOLDER")
