"""The model's own tokenizer, with the parts of Transformers' interface that generation scripts use."""

from collections.abc import Iterable, Sequence
from typing import Any

from tokenmill import _arguments as check
from tokenmill import _native
from tokenmill.engine.prompts import Message, chat_fields, conversations

_TENSOR_OPTIONS = ("return_tensors", "padding", "truncation", "max_length", "return_assistant_tokens_mask")


class Encoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Tokenizer:
    def __init__(self, engine: _native.Engine, facts: dict[str, Any]) -> None:
        self._engine = engine
        self._size: int = facts["tokenizer_size"]
        self.model_max_length: int = facts["max_model_len"]
        self.special_tokens_map: dict[str, str] = facts["special_tokens"]
        self._own_template: str | None = facts["chat_template"]
        self.chat_template = self._own_template
        tokens = [self.special_tokens_map.get(f"{name}_token") for name in ("bos", "eos", "pad", "unk")]
        self.bos_token, self.eos_token, self.pad_token, self.unk_token = tokens
        ids = [None if token is None else engine.id_of(token) for token in tokens]
        self.bos_token_id, self.eos_token_id, self.pad_token_id, self.unk_token_id = ids

    def __len__(self) -> int:
        return self._size

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True, **options: Any) -> Encoding:
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens, **options)
            return Encoding(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(one, add_special_tokens, **options) for one in check.items("text", text, check.text)]
        return Encoding(input_ids=rows, attention_mask=[[1] * len(ids) for ids in rows])

    def encode(
        self, text: str, add_special_tokens: bool = True, *, padding: bool = False, return_tensors: None = None
    ) -> list[int]:
        check.refuse(padding=padding, return_tensors=return_tensors)
        return self._engine.encode(check.text("text", text), check.switch("add_special_tokens", add_special_tokens))

    def tokenize(self, text: str, add_special_tokens: bool = False) -> Any:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens))

    def get_vocab(self) -> dict[str, int]:
        spellings = enumerate(self.convert_ids_to_tokens(range(self._size)))
        return {spelling: token for token, spelling in spellings if spelling is not None}

    def decode(
        self,
        token_ids: int | Iterable[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> str:
        check.refuse(clean_up_tokenization_spaces=clean_up_tokenization_spaces)
        given = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        ids = check.token_ids("token_ids", [given] if isinstance(given, int) else given)
        return self._engine.decode(ids, check.switch("skip_special_tokens", skip_special_tokens))

    def batch_decode(self, sequences: Iterable[int | Iterable[int]], **options: Any) -> list[str]:
        return check.items("sequences", sequences, lambda _, ids: self.decode(ids, **options))

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        if check.is_collection(ids):
            return [self._engine.spelling_of(token) for token in check.token_ids("ids", ids)]
        return self._engine.spelling_of(check.token_id("ids", ids))

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        def find(name: str, token: object) -> int | None:
            found = self._engine.id_of(check.text(name, token))
            return self.unk_token_id if found is None else found

        return find("tokens", tokens) if isinstance(tokens, str) else check.items("tokens", tokens, find)

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        tools: list[dict[str, Any]] | None = None,
        documents: list[dict[str, str]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """Ids, or text without `tokenize`; a list of either for many conversations. Templates get `variables`."""
        check.refuse(**{name: variables.pop(name, None) for name in _TENSOR_OPTIONS})
        if chat_template is None and self.chat_template != self._own_template:
            chat_template = self.chat_template
        fields = chat_fields(chat_template, add_generation_prompt, continue_final_message, tools, variables)
        fields["documents"] = check.optional(check.items, "documents", documents, check.json_object)
        named, many = conversations("conversation", conversation)
        texts = [self._engine.render(check.to_json(name, fields | {"messages": turns})) for name, turns in named]
        rendered = texts if many else texts[0]
        if not check.switch("tokenize", tokenize):
            return rendered
        encoding = self(rendered, add_special_tokens=False)
        return encoding if return_dict else encoding.input_ids
