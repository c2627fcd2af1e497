"""What a drafter gained when its training ended. It is saved beside the weights, for `doctor`."""

from dataclasses import asdict, dataclass
from pathlib import Path

from specjax.checkpoints.hf_config import HFConfig
from specjax.utils.files import write_json

FILE = "assessment.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Assessment:
    """Tokens a round on held-out prompts: of the drafter, and of the model's default drafter."""

    tokens_per_round: float
    default_tokens_per_round: float
    default_drafter: str
    prompts: int

    @property
    def undertrained(self) -> bool:
        return self.tokens_per_round <= self.default_tokens_per_round

    def __str__(self) -> str:
        prompts = "1 held-out prompt" if self.prompts == 1 else f"{self.prompts} held-out prompts"
        figures = (
            f"On {prompts} it gains {self.tokens_per_round:.2f} tokens a round, and the "
            f"default drafter ({self.default_drafter}) gains {self.default_tokens_per_round:.2f}."
        )
        if not self.undertrained:
            return figures
        return (
            f"It is undertrained. {figures} Keep to the default, or train for longer in a new "
            "folder, since a run gathers no more data when it resumes."
        )

    def save(self, folder: Path) -> None:
        write_json(folder / FILE, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "Assessment | None":
        if not (folder / FILE).exists():
            return None
        stated = HFConfig.read(folder / FILE)
        stated.check_version(FORMAT_VERSION)
        return cls(
            stated.number("tokens_per_round"),
            stated.number("default_tokens_per_round"),
            str(stated.get("default_drafter")),
            stated.integer("prompts"),
        )
