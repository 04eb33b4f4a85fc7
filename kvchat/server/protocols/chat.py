"""OpenAI's chat completions."""

from typing import Any

from kvchat import CallDelta, Delta

from ..api_request import ApiRequest, chat_prompt, options_of, token_limit
from ..bodies import Open, Several, TemplatedBody, TextOrList, TextOrObject, Whole
from ..errors import refusal
from ..job import Job
from ..wire import Json
from .completions import VERY_UNLIKELY, ChoicesBody, ChoicesExchange, TopCount, token_name
from .exchange import Events, new_call_id


class Message(Open):
    """Clients send back a reply as they got it, with fields of their own, which the library judges."""

    role: str
    content: TextOrList | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None

    def for_template(self) -> Json:
        is_blank = self.content == [] or (self.content is None and self.role == "assistant")
        return dict(iter(self)) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": "" if is_blank else self.content,
            "reasoning_content": self.reasoning_content or None,
        }


class ChatBody(ChoicesBody, TemplatedBody):
    messages: Several[Message]
    continue_final_message: bool = False
    max_completion_tokens: Whole | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Any] | None = None
    tool_choice: TextOrObject | None = None
    parallel_tool_calls: bool = True


class ChatExchange(ChoicesExchange):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def read(self, given: object) -> ApiRequest:
        body = self.body = ChatBody.read(given)
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", "needs logprobs to be true.")
        prompt = chat_prompt(body, [each.for_template() for each in body.messages], body.continue_final_message)
        options = options_of(
            body,
            max_tokens=token_limit(body, "max_completion_tokens"),
            schema=body.response_format.wanted_schema(),
            top_logprobs=body.top_logprobs if body.logprobs else None,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
        )
        return ApiRequest([prompt], options, body.stream, samples=body.n)

    def opening(self, job: Job) -> Events:
        """The first chunk has no log-probabilities, because OpenAI's package would count them twice."""
        yield from super().opening(job)
        self._begun_calls: set[tuple[int, int]] = set()
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        for index in range(self.asked.choices):
            yield self.head | {"choices": [{"index": index, **first}]}

    def choice(self, index: int, delta: Delta) -> Json | None:
        message: Json = {}
        if not self.streams:
            message = {"role": "assistant", "content": None if delta.tool_calls else ""}
        if delta.answer:
            message["content"] = delta.answer
        if delta.reasoning:  # clients know it by either name
            message |= {"reasoning_content": delta.reasoning, "reasoning": delta.reasoning}
        if delta.call_deltas:
            message["tool_calls"] = [self._call(index, call) for call in delta.call_deltas]
        if not (message or delta.top_logprobs or delta.finish_reason):
            return None
        has_called = delta.tool_calls and delta.finish_reason == "stop"
        return {
            "delta" if self.streams else "message": message,
            "logprobs": self._logprobs(delta),
            "finish_reason": "tool_calls" if has_called else delta.finish_reason,
        }

    def _call(self, choice: int, call: CallDelta) -> Json:
        if (choice, call.index) in self._begun_calls:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._begun_calls.add((choice, call.index))
        begun = {"id": new_call_id(), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        return begun | ({"index": call.index} if self.streams else {})

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.top_logprobs is None:
            return None
        content = []
        for token, logprob, likeliest in zip(delta.token_ids, delta.logprobs, delta.top_logprobs):
            _, is_control = self.job.spellings[token]
            if not is_control:
                top = [self._entry(each.id, each.logprob) for each in likeliest]
                content.append(self._entry(token, logprob) | {"top_logprobs": top})
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        data, _ = self.job.spellings[token]
        return {"token": token_name(data), "logprob": max(logprob, VERY_UNLIKELY), "bytes": list(data)}
