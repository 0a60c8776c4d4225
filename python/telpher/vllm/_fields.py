"""Writes vLLM's settings as an identity's fields, and says which of them count."""

from pathlib import Path

from vllm.config.utils import normalize_value

from ..connector.spelling import Spelling
from ..connector.verdicts import LIBRARY_VERDICTS, read_verdicts

VERDICTS_FILE = Path(__file__).with_name("verdicts.txt")
VERDICTS = LIBRARY_VERDICTS | dict(read_verdicts(VERDICTS_FILE))

_SPELLING = Spelling(normalize_value)
digest, spell, spell_table = _SPELLING.digest, _SPELLING.spell, _SPELLING.spell_table
agreed, agreed_fields = _SPELLING.agreed, _SPELLING.agreed_fields
