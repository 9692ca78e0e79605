"""A checkpoint's tokeniser, chat template and stop tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from met.checkpoint.source import CONFIG, Source, read_table
from met.errors import MetError
from met.files import MAX_TEXT_BYTES, decode_text, read_bytes

_TOKENISER, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_GENERATION = "generation_config.json"
_MAX_TOKENISER_BYTES = 256 << 20


class Tokeniser:
    def __init__(self, source: Source) -> None:
        from tokenizers import Tokenizer

        self._source = source
        text = _read(source, _TOKENISER, _MAX_TOKENISER_BYTES)
        with self._blaming(_TOKENISER, "is not a tokeniser"):
            loaded: Any = Tokenizer.from_str(text)
            # tokenizers 1.0 moved encoding to a compiled form, and made these two attributes.
            if hasattr(loaded, "compile"):
                loaded.padding = loaded.truncation = None
                loaded = loaded.compile()
            else:
                loaded.no_padding()
                loaded.no_truncation()
        self._tokeniser = loaded

    def encode(self, prompt: str, *, chat: bool = False) -> list[int]:
        """As typed, but for a start token that the tokeniser always adds."""
        if prompt.encode("utf-8", "replace").decode() != prompt:
            raise MetError("is not valid UTF-8", field="--prompt", fix="type it in UTF-8")
        text = self._as_chat(prompt) if chat else prompt
        with self._blaming(_TOKENISER, "cannot encode the prompt"):
            return list(self._tokeniser.encode(text, add_special_tokens=not chat).ids)

    def continuation(self, prompt: list[int], tokens: list[int]) -> str:
        """Decoded after the prompt, since a token's leading space can depend on it."""
        with self._blaming(_TOKENISER, "cannot decode the result"):
            before, whole = self._tokeniser.decode(prompt), self._tokeniser.decode(prompt + tokens)
            joined = whole.startswith(before)
            return str(whole[len(before) :] if joined else self._tokeniser.decode(tokens))

    def _as_chat(self, prompt: str) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def raise_exception(message: str) -> NoReturn:
            raise ValueError(message)

        source, settings = self._source, _table(self._source, _SETTINGS)
        file = _TEMPLATE if _TEMPLATE in source.sizes else _SETTINGS
        template = _read(source, file) if file == _TEMPLATE else settings.get("chat_template")
        if not template:
            raise MetError("has no chat template", file=source.label(), fix="leave out --chat")
        with self._blaming(file, "has a chat template that fails", "leave out --chat"):
            if isinstance(template, list):
                template = {each["name"]: each["template"] for each in template}["default"]
            special = {
                key: value["content"] if isinstance(value, dict) else value
                for key, value in settings.items()
                if key.endswith("_token") and value
            }
            sandbox = ImmutableSandboxedEnvironment(
                trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
            )
            return sandbox.from_string(template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                raise_exception=raise_exception,
                strftime_now=_fixed_date,
                **special,
            )

    @contextmanager
    def _blaming(
        self, file: str, cause: str, fix: str = "download it again, or give --prompt-tokens"
    ) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # neither library has a narrower base for its errors
            label = self._source.label(file)
            raise MetError(f"{cause} ({str(error)[:200]})", file=label, fix=fix) from None


def open_tokeniser(source: Source) -> Tokeniser | None:
    return Tokeniser(source) if _TOKENISER in source.sizes else None


def stop_tokens(source: Source) -> list[int]:
    config = _table(source, CONFIG)
    places = (
        (_GENERATION, _table(source, _GENERATION)),
        (CONFIG, config),
        (CONFIG, config.get("text_config")),
    )
    for file, table in places:
        if isinstance(table, dict) and (found := table.get("eos_token_id")) is not None:
            listed = found if isinstance(found, list) else [found]
            if any(type(token) is not int for token in listed):
                raise MetError(
                    "is not a token id, or a list of them",
                    file=source.label(file),
                    field="eos_token_id",
                    fix="give whole numbers with no quotes, or pass --ignore-eos",
                )
            return listed
    return []


def _fixed_date(layout: str) -> str:
    """Some templates print today's date, which would make each day's logits differ."""
    from datetime import date

    return date(2025, 1, 1).strftime(layout)


def _read(source: Source, file: str, limit_bytes: int = MAX_TEXT_BYTES) -> str:
    return decode_text(read_bytes(source.fetch(file), limit_bytes), source.label(file))


def _table(source: Source, file: str) -> dict[str, Any]:
    table = read_table(source, file, MAX_TEXT_BYTES) if file in source.sizes else {}
    return table if isinstance(table, dict) else {}
