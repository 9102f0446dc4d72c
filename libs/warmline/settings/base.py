"""The base of every table in `warmline.toml`."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    # A misspelt name must stop start-up, and an error must not echo a key.
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)
